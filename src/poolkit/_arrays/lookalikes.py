"""Lists, subclasses and proxies as plain NumPy arrays, unless that would lose what they mean."""

import itertools
import sys
from collections import deque
from typing import Any

import numpy

from .base import Array
from .registry import loader_for

_NESTING = list, tuple, deque

# The module and name of a class that holds a mask, what users call it, and how to do without.
_FILL = "x.astype(float).filled(numpy.nan)"
_MASKED = (
    ("numpy.ma", "MaskedArray", "a NumPy masked array", _FILL),
    ("astropy.utils.masked", "Masked", "an astropy Masked array", _FILL),
    ("astropy.nddata", "NDData", "an astropy {}", "numpy.where(x.mask, numpy.nan, x.data)"),
)


def _loaded(module: str, name: str) -> Any:
    """A library's class for `isinstance`. Nothing matches if the library was never imported."""
    return getattr(sys.modules.get(module), name, ())


def _refuse_mask(array: Any, name: str) -> None:
    for module, class_name, called, recipe in _MASKED:
        if isinstance(array, _loaded(module, class_name)) and array.mask is not None:
            raise TypeError(
                f"{name} is {called.format(array.__class__.__name__)}, whose mask would be lost: "
                f"pass a plain array, such as {recipe} where a call has nan='skip'"
            )


def _refuse_masked_entries(nested: Any, rank: int, name: str) -> None:
    """Go through nested lists a level at a time, by type, which keeps long ones quick."""
    maskable = tuple([_loaded(module, class_name) for module, class_name, _, _ in _MASKED])
    # Most entries are numbers. NumPy's masked ones become NaN, so only astropy's can hide there.
    depth = rank if "astropy.utils.masked" in sys.modules else rank - 1
    rows, entries = [nested], itertools.chain.from_iterable
    for level in range(1, depth + 1):
        types = set(map(type, entries(rows)))
        if any(issubclass(cls, maskable) for cls in types):
            for entry in entries(rows):
                if entry is not numpy.ma.masked:
                    _refuse_mask(entry, f"an entry of {name}")
        if level == depth or not any(issubclass(cls, _NESTING) for cls in types):
            return
        rows = [entry for entry in entries(rows) if isinstance(entry, _NESTING)]


def _claim(array: Any) -> str:
    return f"a {type(array).__name__} that only claims to be a {array.__class__.__name__}"


def plain_input(array: Any, name: str) -> Array:
    """`numpy.asarray(array)`, or an error that says what the object is."""
    if isinstance(array, _loaded("torch.fx", "Proxy")):
        raise TypeError(
            f"{name} is a torch.fx Proxy, which has no values: use poolkit.torch.nn, "
            "or make the call in a function that torch.fx.wrap marks as a leaf"
        )
    if loader_for(array.__class__):
        raise TypeError(f"{name} is {_claim(array)}: pass the array itself")
    _refuse_mask(array, name)
    try:
        converted = numpy.asanyarray(array)
    except ValueError as error:
        if isinstance(array, _NESTING):
            raise ValueError(f"{name} is not a rectangular array: {error}") from None
        raise ValueError(
            f"{name} is a {type(array).__name__}, which NumPy cannot read as an array: {error}"
        ) from None
    if isinstance(array, _NESTING):
        _refuse_masked_entries(array, converted.ndim, name)
    # Readers of files give a masked array whether or not anything is missing.
    elif isinstance(converted, _loaded("numpy.ma", "MaskedArray")) and numpy.ma.is_masked(
        converted
    ):
        _refuse_mask(converted, f"what {name} converts to")
    return numpy.asarray(converted)


def plain_output(array: Any, name: str) -> Array:
    """A plain view of a subclass's instance, if kernels may write its memory and no more."""
    cls = type(array)
    if not issubclass(cls, numpy.ndarray):
        what = _claim(array) if isinstance(array, numpy.ndarray) else f"a {cls.__name__}"
        raise TypeError(f"{name} is {what}, but must be a NumPy array")
    _refuse_mask(array, name)
    for attribute in ("unit", "units"):
        if (unit := getattr(array, attribute, None)) is not None:
            raise TypeError(
                f"{name} is a {cls.__name__} in '{unit}', but must be a plain array: "
                "results have no unit, and would not be converted to that one"
            )
    view = numpy.asarray(array)
    for attribute in ("shape", "strides", "dtype"):
        claimed, real = getattr(array, attribute), getattr(view, attribute)
        if claimed != real:
            raise TypeError(
                f"{name} is a {cls.__name__} that gives its {attribute} as {claimed}, "
                f"but must give that of its memory, {real}"
            )
    return view
