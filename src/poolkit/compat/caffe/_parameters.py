"""The fields of Caffe's `PoolingParameter` -> windows."""

from dataclasses import dataclass
from typing import Any

from poolkit._problem import arguments
from poolkit._problem.axis import Rounding, Windows, padded_windows

from .._shared import enumerated

Pair = tuple[int, ...]


def pool_method(value: Any, name: str) -> str:
    method = enumerated(value, name, ("MAX", "AVE", "STOCHASTIC"))
    if method == "STOCHASTIC":
        raise ValueError(f"{name} is STOCHASTIC, but only MAX and AVE are offered")
    return method


def pair(least: int, **fields: Any) -> Pair | None:
    """Read (height, width) from a single field, or else from its `_h` and `_w` fields."""
    single, height, width = fields
    given = {name: value for name, value in fields.items() if value is not None}
    if list(given) not in ([], [single], [height, width]):
        raise ValueError(f"{given} is given, but Caffe takes {single} or both {height} and {width}")
    numbers = [arguments.integer(value, name, least) for name, value in given.items()]
    return (numbers[0], numbers[-1]) if numbers else None


@dataclass(frozen=True)
class Geometry:
    kernel: Pair | None
    stride: Pair
    pad: Pair
    global_pooling: bool
    round_mode: str

    def __post_init__(self) -> None:
        if self.global_pooling:
            if (self.kernel, self.stride, self.pad) != (None, (1, 1), (0, 0)):
                raise ValueError(f"{self}, but global_pooling takes no kernel, stride 1 and pad 0")
        elif self.kernel is None:
            raise ValueError("kernel_size, or kernel_h and kernel_w, or global_pooling is needed")
        elif any(p >= k for p, k in zip(self.pad, self.kernel, strict=True)):
            raise ValueError(f"{self}, but the pad must be smaller than the kernel")

    def __str__(self) -> str:
        return f"the kernel is {self.kernel}, the stride {self.stride} and the pad {self.pad}"

    def axes(self, shape: tuple[int, ...]) -> list[Windows]:
        if len(shape) != 4:
            raise ValueError(f"x has shape {shape}, but must be (num, channels, height, width)")
        # Padding on either axis makes Caffe drop an empty last window on both.
        ceil: Rounding = "ceil_drop" if any(self.pad) else "ceil"
        rounding = ceil if self.round_mode == "CEIL" else "floor"
        steps = zip(shape[2:], self.kernel or shape[2:], self.stride, self.pad, strict=True)
        axes = [padded_windows(size, k, s, 1, p, p, rounding) for size, k, s, p in steps]
        if min(axis.out for axis in axes) < 1:
            raise ValueError(f"{self}, but no window fits in x of shape {shape}")
        return axes
