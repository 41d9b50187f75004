"""The windows along one pooled axis, with every framework's rounding already resolved."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

Size = Annotated[Any, "size"]
"""An int, which a kernel that is shared between shapes receives as a run-time argument."""

Rounding = Literal["floor", "ceil", "ceil_drop"]

LARGEST = 1 << 40
"""The limit on a window's span, a stride, a padding and an output size."""


@dataclass(frozen=True)
class Windows:
    """Tap `j` of output `o` is at `o * stride - before + j * dilation`.

    A tap is real inside `[0, size)`, padding inside `[-before, size + after)` and overhang beyond.
    `before` and `after` may be negative, and `after` matters only to a mean's divisor.
    """

    size: Size
    out: Size
    window: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return self.dilation * (self.window - 1) + 1

    @property
    def overlap(self) -> int:
        """About how many windows cover one input element."""
        return -(-self.window // self.stride)

    @property
    def spacing(self) -> int:
        """Only outputs a multiple of this apart have taps in common."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def extent(self) -> int:
        """A bound on the distance between any two taps or elements."""
        last = (self.out - 1) * self.stride + self.span
        return int(max(last, self.size) + abs(self.before) + abs(self.after))

    @property
    def beyond(self) -> int:
        """How far the last window reaches past the input."""
        return int(max((self.out - 1) * self.stride - self.before + self.span - self.size, 0))

    @property
    def all_real(self) -> bool:
        """No tap is padding or overhang."""
        return self.before <= 0 and not self.beyond

    @property
    def none_empty(self) -> bool:
        """Every window is known to hold a real tap."""
        last_start = (self.out - 1) * self.stride - self.before
        meets = self.span > self.before and last_start < self.size
        return bool(meets and (self.dilation <= self.size or self.before <= 0))


@dataclass(frozen=True)
class Bins:
    """Adaptive windows: output `o` reads `[floor(o * size / out), ceil((o + 1) * size / out))`."""

    size: Size
    out: Size

    dilation = 1
    all_real = True
    none_empty = True

    @property
    def window(self) -> Size:
        """A bound on the length of a bin, exact when there is one bin."""
        return (self.size + 2 * self.out - 2) // self.out

    @property
    def overlap(self) -> int:
        return int(-(-self.out // self.size))

    @property
    def extent(self) -> int:
        """A bound on the numbers met while working out the bins."""
        return int((self.size + 1) * (self.out + 1))


Axis = Windows | Bins


def padded_windows(
    size: int,
    window: int,
    stride: int,
    dilation: int = 1,
    before: int = 0,
    after: int = 0,
    rounding: Rounding = "floor",
) -> Windows:
    """The windows that fit; `out` is below 1 if none does.

    "ceil" lets the last window overhang; "ceil_drop" does too, unless it starts past the input.
    """
    room = size + before + after - dilation * (window - 1) - 1
    out = (room + (0 if rounding == "floor" else stride - 1)) // stride + 1
    if rounding == "ceil_drop" and (out - 1) * stride >= size + before:
        out -= 1
    return Windows(size, out, window, stride, dilation, before, after)


def same_windows(size: int, window: int, stride: int, dilation: int, lower: bool) -> Windows:
    """`ceil(size / stride)` windows; an odd padding's larger half goes in front if `lower`."""
    out = (size + stride - 1) // stride
    total = max((out - 1) * stride + dilation * (window - 1) + 1 - size, 0)
    before = (total + int(lower)) // 2
    return Windows(size, out, window, stride, dilation, before, total - before)
