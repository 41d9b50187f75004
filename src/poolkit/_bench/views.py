"""Views of a larger or differently ordered array, as slicing gives them."""

from collections.abc import Sequence
from dataclasses import dataclass

from poolkit._arrays.base import Array

_MARGIN = 5


@dataclass(frozen=True)
class View:
    """kind: "channel" (the second of three), or "flip", "step", "crop" or "transpose" of `dims`."""

    kind: str
    dims: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.kind + "".join(map(str, self.dims))

    def base_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the array whose view has `shape`.

        >>> View("step", (0,)).base_shape((4, 6)), View("channel").base_shape((4, 6))
        ((8, 6), (4, 6, 3))
        """
        base = list(shape)
        for dim, opposite in zip(self.dims, self.dims[::-1], strict=True):
            sizes = {"step": 2 * shape[dim], "crop": shape[dim] + 2 * _MARGIN}
            base[dim] = sizes.get(self.kind, shape[opposite if self.kind == "transpose" else dim])
        return (*base, 3) if self.kind == "channel" else tuple(base)

    def of(self, base: Array) -> Array:
        if self.kind == "channel":
            return base[..., 1]
        if self.kind == "transpose":
            return base.swapaxes(*self.dims)
        steps = {"flip": slice(None, None, -1), "step": slice(None, None, 2)}
        part = steps.get(self.kind, slice(_MARGIN, -_MARGIN))
        return base[tuple(part if dim in self.dims else slice(None) for dim in range(base.ndim))]
