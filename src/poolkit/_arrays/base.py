"""What the engine needs of a framework's arrays."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy

from poolkit._problem.layout import Layout

Array = Any


def is_number(value: Any) -> bool:
    """Whether it is a real number of Python's or NumPy's, and no array."""
    return (
        isinstance(value, (int, float, numpy.integer, numpy.floating)) and type(value) is not bool
    )


class Adapter:
    kind: str
    """What users call such an array."""

    def takes_over(self, array: Array) -> bool:
        """Whether the framework must see the call, to trace, defer or differentiate it."""
        return False

    def shortcut(self, pool: Any, x: Array) -> Array | None:
        """`pool(x)`, if the framework has a quicker way to it than a bound call."""
        return None

    def pool(self, pool: Any, x: Array, out: Array | None) -> Any:
        """`pool(x, out=out)` as an operation of the framework, for an `x` that it takes over."""
        raise NotImplementedError

    def vjp(self, pool: Any, x: Array) -> tuple[Any, Callable[..., Array]]:
        """`pool.vjp(x)` likewise."""
        raise NotImplementedError

    def fused(self, pool: Any, x: Array, operands: Mapping[str, Array], out: Array | None) -> Any:
        """`pool` for a layer with a prologue, whose `operands` are any of "scale" and "shift"."""
        raise NotImplementedError

    def fused_vjp(
        self, pool: Any, x: Array, operands: Mapping[str, Array]
    ) -> tuple[Any, Callable[..., Any]]:
        """`vjp` likewise."""
        raise NotImplementedError

    def operand(self, value: Any, x: Array) -> Any:
        """A scale or shift as an array of x's kind and device, if it is a number that can be."""
        return value

    def unpool(self, job: Any, y: Array, indices: Array, check: bool | None) -> Array:
        """`max_unpool` likewise."""
        raise NotImplementedError

    def unpool_shortcut(self, y: Array, indices: Array, *options: Any) -> Array | None:
        """`max_unpool` with these options, if the framework has a quicker way than a bound call."""
        return None

    def stand_in(self, array: Any) -> Array:
        """An array with memory whose plan is the one that `array` would get."""
        return self.adopt(array, "x")

    def adopt(self, array: Any, name: str) -> Array:
        """An input as an array whose memory holds its values, or an error that names it."""
        return array

    def view(self, array: Any, name: str) -> Array:
        """Like `adopt`, except that the bytes may be left in the other order."""
        return self.adopt(array, name)

    def check_output(self, array: Any, name: str) -> None:
        """Refuse what cannot be written in place."""

    def written(self, array: Array) -> None:
        """Tell the framework that a kernel changed one of the caller's arrays."""

    def extremes(self, integers: Array) -> list[int]:
        """The least and the largest element. The least may be left out if none is negative."""
        return [int(integers.min()), int(integers.max())]

    def signature(self, array: Array) -> Hashable:
        """Quick to make, and equal only for arrays of one layout on one device."""
        raise NotImplementedError

    def layout(self, array: Array, name: str) -> Layout:
        raise NotImplementedError

    def gpu(self, array: Array) -> int | None:
        """The number of the GPU that holds it, or None for the CPU."""
        return None

    def address(self, array: Array) -> int:
        raise NotImplementedError

    def locator(self, layout: Layout, name: str) -> Callable[[Array], int]:
        """`address` for a caller's arrays of that layout. It refuses one whose memory is gone."""
        return self.address

    def allocator(self, layout: Layout, gpu: int | None) -> Callable[[], Array]:
        """Makes uninitialised arrays of a dense layout, on the current stream."""
        raise NotImplementedError

    def stream(self, gpu: int) -> int:
        """The current stream on that GPU."""
        raise NotImplementedError
