"""The windows along one pooled axis, with every framework's rounding already resolved.

Each kind of axis is one class in the union `Axis`, and other code asks it and never tests its
type. `Windows` documents the members that all kinds share. A kind that is not `regular` has no
padding, and also gives `covering`.

`start`, `taps` and `covering` take generated values as well as ints, so they use only operators.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

Size = Annotated[Any, "size"]
"""An int, which a generic kernel receives as a run-time argument."""

Length = Annotated[int, "length"]
"""A number that follows from the window. Above 1, it is an argument of a kernel for any window."""

Padding = Annotated[int, "padding"]
"""The same for a padding above 0."""

Rounding = Literal["floor", "ceil", "ceil_drop", "ceil_onnx"]

LARGEST = 1 << 40
"""The limit on a window's span, a stride, a padding and an output size."""

MAX_VOLUME = 1 << 60
"""The limit on the elements of an array, which keeps every offset within 64 bits."""

# Even bins up to this length become regular windows, which unroll. Longer ones stay bins, so
# that a stream of input sizes shares one kernel.
SHORT_BIN = 8


@dataclass(frozen=True)
class Windows:
    """Equally spaced windows: tap `j` of output `o` is at `o * stride - before + j * dilation`.

    A tap is real inside `[0, size)`, padding inside `[-before, size + after)` and overhang beyond.
    `before` and `after` may be negative, and `after` matters only to a mean's divisor.
    """

    size: Size
    out: Size
    window: Length
    stride: Length = 1
    dilation: int = 1
    before: Padding = 0
    after: Padding = 0

    is_global = False
    """Whether the axis is one window over the whole input, whatever its size."""

    @property
    def regular(self) -> "Windows | None":
        """The axis as equally spaced windows of one length, or None if they are not."""
        return self

    @property
    def overlap(self) -> int:
        """About how many windows cover one input element."""
        return -(-self.window // self.stride)

    @property
    def disjoint(self) -> bool:
        """Whether it is known that no two windows' spans meet."""
        return self.span <= self.stride

    @property
    def extent(self) -> int:
        """A bound on the numbers that are met while locating taps."""
        last = (self.out - 1) * self.stride + self.span
        return int(max(last, self.size) + abs(self.before) + abs(self.after))

    @property
    def all_real(self) -> bool:
        """Whether no tap is padding or overhang."""
        return self.before <= 0 and not self.beyond

    @property
    def none_empty(self) -> bool:
        """Whether every window is known to hold a real tap."""
        last_start = (self.out - 1) * self.stride - self.before
        meets = self.span > self.before and last_start < self.size
        return bool(meets and (self.dilation <= self.size or self.before <= 0))

    @property
    def period(self) -> tuple[int, int]:
        """The inputs and the outputs after which the pattern of windows repeats."""
        return self.stride, 1

    def start(self, output: Any) -> Any:
        """The position of an output's first tap."""
        return output * self.stride - self.before

    def taps(self, output: Any) -> Any:
        """How many taps an output has, real or not."""
        return self.window

    def cropped(self, first: int, count: int) -> tuple[int, "Windows"]:
        """The first input that `count` outputs from `first` on need, and those outputs' own axis.

        Both numbers are multiples of the outputs in a `period`.
        """
        low, high = self.start(first), self.start(first + count - 1) + self.span
        # Windows that are all padding still get one element, since no axis may be empty.
        start = min(max(low, 0), self.size - 1)
        stop = max(min(high, self.size), start + 1)
        after = min(max(high, stop), self.size + self.after) - stop
        return start, replace(self, size=stop - start, out=count, before=start - low, after=after)

    def simplified(self) -> "Axis":
        """The same windows, with their taps in the same order, in the form that runs best."""
        plain = self.out == self.dilation == 1 and self.before == 0 and self.after >= 0
        return Bins(self.size, 1).simplified() if plain and self.window == self.size else self

    def check(self, dim: int, shape: tuple[int, ...]) -> None:
        """Refuse an axis that has no output or is too large. It pools `dim` of `shape`."""
        spans = (
            f"on axis {dim} the window spans {self.span} "
            f"(window {self.window}, dilation {self.dilation})"
        )
        if self.out < 1:
            raise ValueError(
                f"{spans} but the padded input has {self.size + self.before + self.after}; "
                f"x has shape {shape}, padding is {(self.before, self.after)}"
            )
        if self.span > LARGEST:
            raise ValueError(f"{spans}, but the limit is 2**40")

    # Only regular windows have the members below.

    @property
    def span(self) -> int:
        """The elements from a window's first tap to its last."""
        return self.dilation * (self.window - 1) + 1

    @property
    def spacing(self) -> int:
        """Only outputs a multiple of this apart have taps in common."""
        return 1 if self.dilation == 1 else self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def beyond(self) -> int:
        """How far the last window extends past the input."""
        return int(max(self.start(self.out - 1) + self.span - self.size, 0))

    def mirrored(self) -> "Windows":
        """At stride 1, the outputs whose windows cover each input, as windows over the outputs."""
        before = self.span - 1 - self.before
        return Windows(self.out, self.size, self.window, 1, self.dilation, before)


@dataclass(frozen=True)
class Bins:
    """Adaptive windows: output `o` reads `[floor(o * size / out), ceil((o + 1) * size / out))`."""

    size: Size
    out: Size

    regular = None
    dilation = 1
    all_real = True
    none_empty = True

    @property
    def is_global(self) -> bool:
        return isinstance(self.out, int) and self.out == 1

    @property
    def disjoint(self) -> bool:
        return bool(self.size % self.out == 0)

    @property
    def window(self) -> Size:
        """A bound on the length of a bin, exact when there is one bin."""
        return (self.size + 2 * self.out - 2) // self.out

    @property
    def overlap(self) -> int:
        return int(-(-self.out // self.size))

    @property
    def extent(self) -> int:
        return int((self.size + 1) * (self.out + 1))

    @property
    def period(self) -> tuple[int, int]:
        periods = math.gcd(self.size, self.out)
        return self.size // periods, self.out // periods

    def start(self, output: Any) -> Any:
        return 0 if self.is_global else output * self.size // self.out

    def taps(self, output: Any) -> Any:
        if self.is_global:
            return self.size
        return ((output + 1) * self.size + (self.out - 1)) // self.out - self.start(output)

    def covering(self, first: Any, last: Any) -> tuple[Any, Any]:
        """The range of the outputs whose windows hold any input from `first` to `last`."""
        if self.is_global:
            return 0, 1
        return first * self.out // self.size, ((last + 1) * self.out + (self.size - 1)) // self.size

    def cropped(self, first: int, count: int) -> tuple[int, "Bins"]:
        return self.start(first), Bins(count * self.size // self.out, count)

    def simplified(self) -> "Axis":
        length, uneven = divmod(self.size, self.out)
        longest = SHORT_BIN if self.out > 1 else 1
        return self if uneven or length > longest else Windows(self.size, self.out, length, length)

    def check(self, dim: int, shape: tuple[int, ...]) -> None:
        if self.extent >= MAX_VOLUME:
            raise ValueError(
                f"output_size is {self.out} on axis {dim} of size {self.size}, "
                "but (size + 1) * (output_size + 1) must be below 2**60"
            )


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

    "ceil" adds to the windows of "floor" one that overhangs the padding, if any of the padded input
    is left over. "ceil_drop" adds that window only if it starts before the input ends. "ceil_onnx"
    drops a last window that starts past the input even if "floor" has it, which takes an end
    padding as long as the window.
    """
    free = size + before + after - dilation * (window - 1) - 1
    out = (free + (0 if rounding == "floor" else stride - 1)) // stride + 1
    if rounding in ("ceil_drop", "ceil_onnx") and (out - 1) * stride >= size + before:
        out = free // stride + 1 if rounding == "ceil_drop" else out - 1
    return Windows(size, out, window, stride, dilation, before, after)


def same_windows(size: int, window: int, stride: int, dilation: int, lower: bool) -> Windows:
    """`ceil(size / stride)` windows; an odd padding's larger half goes in front if `lower`."""
    out = (size + stride - 1) // stride
    total = max((out - 1) * stride + dilation * (window - 1) + 1 - size, 0)
    before = (total + int(lower)) // 2
    return Windows(size, out, window, stride, dilation, before, total - before)


def causal_windows(size: int, window: int, stride: int, dilation: int) -> Windows:
    """Windows that end at the first element, and then at every `stride`-th."""
    return padded_windows(size, window, stride, dilation, before=dilation * (window - 1))
