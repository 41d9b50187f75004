"""Arguments as people write them -> clean values, or an error with the name, value and rule."""

import contextlib
import math
import numbers
import operator
import sys
import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any, TypeVar

from .axis import LARGEST

Choice = TypeVar("Choice", bound=str)

_MOST_ENTRIES = 128


def is_sequence(value: Any) -> bool:
    if isinstance(value, int | str | bytes | Mapping | Set):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def entries(value: Any, name: str) -> list[Any]:
    """A sequence's. One that is far too long, such as the data itself, is not gone through."""
    if len(value) > _MOST_ENTRIES:
        raise ValueError(f"{name} has {len(value)} entries, but must have only a few, one an axis")
    return list(value)


def _plain(value: Any) -> Any:
    """A scalar or 0-d array of any framework as Python's own number, unless it is being traced."""
    with contextlib.suppress(TypeError, AttributeError):
        return value.item() if value.ndim == 0 else value
    return value


class TracedInteger(int):
    """A size that `torch.jit.trace` gave as the tensor `source`, which the trace must follow."""

    source: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def integer(value: Any, name: str, least: int = 1, whole: Any = None) -> int:
    """`whole` is the argument to show, when `value` is only an entry of it."""
    if type(value) is int and least <= value <= LARGEST:
        return value  # as is a size that torch.compile traces
    shown = value if whole is None else whole
    is_bool = isinstance(_plain(value), bool)
    if is_bool or is_sequence(value) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {shown!r}, but takes integers only")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {shown!r}, but takes integers only") from None
    if number < least:
        raise ValueError(f"{name} is {shown!r}, but must be at least {least}")
    if number > LARGEST:
        raise ValueError(f"{name} is {shown!r}, but must be at most 2**40")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor) and torch.jit.is_tracing():
        number = TracedInteger(number)
        number.source = value
    return number


def integers(value: Any, name: str, least: int = 1) -> int | tuple[int, ...]:
    """One integer, or a tuple of them."""
    if is_sequence(value):
        return tuple([integer(entry, name, least, value) for entry in entries(value, name)])
    return integer(value, name, least)


def per_axis(value: Any, count: int, name: str) -> tuple[Any, ...]:
    """A tuple of `count` entries as it is; anything else `count` times."""
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        if name == "padding":
            _refuse_flat_sides(value, count)
        raise ValueError(f"{name} is {value!r}, but needs one entry for each of {count} axes")
    return value


def _refuse_flat_sides(pairs: tuple[tuple[int, int], ...], count: int) -> None:
    """Two amounts an axis, such as `padding=(2, 0)` on a series, were meant as its two sides."""
    flat = tuple([before for before, after in pairs if before == after])
    if len(flat) == len(pairs) == 2 * count:
        meant = list(zip(flat[::2], flat[1::2], strict=True))
        raise ValueError(
            f"padding is {flat}, but needs one entry for each of {count} axes: "
            f"to pad by (before, after), write padding={meant}"
        )


def _check_constant(value: Any, name: str) -> None:
    """Only arrays have gradients. PyTorch cannot say whether this one will be asked for."""
    if isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(f"{name} is traced by JAX, but must be a constant number")
    torch = sys.modules.get("torch")
    if torch and getattr(value, "requires_grad", False) and torch.is_grad_enabled():
        warnings.warn(
            f"{name} requires a gradient, but is taken as a constant and gets none", stacklevel=1
        )


def real(value: Any, name: str) -> float:
    if not isinstance(value, int | float):
        _check_constant(value, name)
    plain = _plain(value)
    if isinstance(plain, bool) or not isinstance(plain, numbers.Real):
        raise TypeError(f"{name} is {value!r}, but must be a real number")
    try:
        return float(plain)
    except OverflowError:
        return -math.inf if plain < 0 else math.inf


def element(value: Any, name: str) -> float:
    """A value for an array to hold. An integer stays exact, and every NaN is one object."""
    number, plain = real(value, name), _plain(value)
    if isinstance(plain, numbers.Integral) and abs(number) <= 2.0**64:
        return int(plain)
    return number if number == number else math.nan


def flag(value: Any, name: str) -> bool:
    if not isinstance(_plain(value), int) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}, but must be True or False")
    return bool(value)


def choice(value: Any, name: str, choices: Sequence[Choice]) -> Choice:
    """The one of `choices` that `value` spells, in any letter case."""
    for candidate in choices:
        if isinstance(value, str) and value.strip().lower() == candidate.lower():
            return candidate
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def check_like(name: str, dtype: Any, shape: Any, wanted_dtype: Any, wanted_shape: Any) -> None:
    """Refuse an array of another type or shape. The types are of any one framework."""
    if dtype != wanted_dtype:
        raise TypeError(f"{name} has dtype {dtype}, but must have dtype {wanted_dtype}")
    if tuple(shape) != tuple(wanted_shape):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but must have shape {tuple(wanted_shape)}"
        )


def padding(value: Any) -> str | int | tuple[tuple[int, int], ...]:
    """A named rule, one amount for every side, or a (before, after) pair an axis."""
    if isinstance(value, str):
        rule = choice(value, "padding", ("valid", "same", "same_lower", "causal"))
        return 0 if rule == "valid" else rule
    if not is_sequence(value):
        return integer(value, "padding", 0)
    pairs = []
    for entry in entries(value, "padding"):
        sides = entries(entry, "padding") if is_sequence(entry) else [entry, entry]
        if len(sides) != 2:
            raise ValueError(
                f"padding is {value!r}, but each entry must be an integer or a (before, after) pair"
            )
        before, after = [integer(side, "padding", 0, value) for side in sides]
        pairs.append((before, after))
    return tuple(pairs)


def _axes_hint(size: Any, name: str, shape: tuple[int, ...]) -> str:
    *batch, _, width, channels = shape
    last_two = f"{name}=({size}, {size}) for the last two"
    # Grey, RGB or RGBA. The planes of feature maps may be as small, but are mostly square.
    if channels in (1, 3, 4) and channels != width:
        rows = len(batch)
        return f"write axes={(rows, rows + 1)} for an image with its channels last, or {last_two}"
    return f"write {last_two}, or name them, as in axes=(0, 1)"


def pooled_dims(axes: Any, sizes: Any, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The dimensions that `axes` names, or else that `sizes` (the argument `name`) implies."""
    rank = len(shape)
    if axes is not None:
        if not all(-rank <= axis < rank for axis in axes):
            raise ValueError(f"axes is {axes}, but an array of shape {shape} has only {rank} axes")
        dims = tuple([axis % rank for axis in axes])
        if len(set(dims)) != len(dims):
            raise ValueError(f"axes is {axes}, but must not name an axis twice")
        return dims
    if not isinstance(sizes, tuple) and rank > 2:
        raise ValueError(
            f"{name} is {sizes}, which does not say which axes of shape {shape} to pool: "
            + _axes_hint(sizes, name, shape)
        )
    count = len(sizes) if isinstance(sizes, tuple) else max(rank, 1)
    if count > rank:
        raise ValueError(f"{name} is {sizes}, but an array of shape {shape} has only {rank} axes")
    return tuple(range(rank - count, rank))
