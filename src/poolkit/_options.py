"""The options of `Pool` as people write them -> the clean values that it holds."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._problem import arguments
from ._problem.axis import LARGEST
from ._problem.borders import MODES
from ._problem.dtypes import BOOL, as_dtype
from ._problem.kinds import KINDS
from ._problem.prologue import ACTIVATIONS

Ints = int | Sequence[int]
Axes = Ints | str | Sequence[str]
Padding = int | str | Sequence[int | Sequence[int]]
Border = str | Sequence[str | None]
OutputSize = int | Sequence[int | None]

OF_WINDOWS = ("stride", "padding", "dilation", "ceil_mode", "border", "cval")
MAY_BE_NONE = (
    "window",
    "stride",
    "output_size",
    "axes",
    "divisor",
    "dtype",
    "activation",
    "border",
    "empty",
    "q",
)

OF_REDUCTION = ("cval", "min_count", "empty", "ddof", "q", "method")
"""The options that are fields of `Reduction` too. PyTorch and JAX carry any that is listed here."""

_METHODS = ("linear", "lower", "higher", "midpoint", "nearest")


def sizes(value: Any, name: str, least: int = 1) -> int | tuple[int, ...]:
    """One integer, or a tuple of at least one."""
    numbers = arguments.integers(value, name, least)
    if numbers == ():
        raise ValueError(f"{name} is {value!r}, but must have at least one entry")
    return numbers


def axes(value: Any, name: str) -> tuple[int, ...]:
    numbers = sizes(value, name, least=-LARGEST)
    return numbers if isinstance(numbers, tuple) else (numbers,)


def axes_or_names(value: Any, name: str) -> tuple[int, ...] | tuple[str, ...]:
    given = arguments.entries(value, name) if arguments.is_sequence(value) else [value]
    names = tuple([str(entry) for entry in given if isinstance(entry, str)])
    if not names:
        return axes(value, name)
    if len(names) < len(given):
        raise TypeError(f"{name} is {value!r}, but must be all numbers or all names")
    if len(set(names)) < len(names):
        raise ValueError(f"{name} is {value!r}, but must not name an axis twice")
    return names


def shape(value: Any) -> tuple[int, ...]:
    numbers = arguments.integers(value, "shape", 0)
    return numbers if isinstance(numbers, tuple) else (numbers,)


def bin_count(value: Any, name: str, whole: Any) -> Any:
    """An output size. One that PyTorch traces, as an int or a `SymInt`, stays a symbol."""
    return value if type(value).__name__ == "SymInt" else arguments.integer(value, name, 1, whole)


def norm_order(value: Any, name: str) -> float:
    p = arguments.real(value, name)
    if not p > 0:
        raise ValueError(f"{name} is {value!r}, but must be above 0")
    return p


def _output_size(value: Any, name: str) -> Any:
    if not arguments.is_sequence(value):
        return bin_count(value, name, value)
    if len(value) == 0:
        return sizes(value, name)
    return tuple(
        [n if n is None else bin_count(n, name, value) for n in arguments.entries(value, name)]
    )


def _divisor(value: Any, name: str) -> float:
    divisor = arguments.real(value, name)
    if not sys.float_info.min <= abs(divisor) < math.inf:
        raise ValueError(f"{name} is {value!r}, but must be finite and not 0 or subnormal")
    return divisor


def _result_dtype(value: Any, name: str) -> str:
    dtype = as_dtype(value, name)
    if dtype is BOOL:
        raise TypeError(f"{name} is bool, but a sum, mean or quantile must be a number")
    return dtype.name


def _border(value: Any, name: str) -> str | tuple[str | None, ...]:
    if not arguments.is_sequence(value):
        return arguments.choice(value, name, MODES)
    modes = arguments.entries(value, name)
    return tuple([None if mode is None else arguments.choice(mode, name, MODES) for mode in modes])


def _ddof(value: Any, name: str) -> float:
    ddof = arguments.element(value, name)
    if not 0 <= ddof <= LARGEST:
        raise ValueError(f"{name} is {value!r}, but must be from 0 to 2**40")
    return ddof


def _quantile(value: Any, name: str) -> float:
    q = arguments.real(value, name)
    if not 0 <= q <= 1:
        raise ValueError(f"{name} is {value!r}, but must be from 0 to 1")
    return q


def as_text(options: Mapping[str, Any]) -> str:
    """Clean options as in "border=wrap,None, cval=0.5", which has nothing that C++ must escape."""

    def spelled(value: Any) -> str:
        return "".join([f"{each}," for each in value]) if isinstance(value, tuple) else f"{value}"

    return " ".join([f"{name}={spelled(value)}" for name, value in options.items()])


def from_text(text: str) -> dict[str, Any]:
    """The options that `as_text` spelled. They have yet to be cleaned."""

    def meant(word: str) -> Any:
        if word.endswith(","):
            return tuple([meant(each) for each in word.split(",")[:-1]])
        if word.removeprefix("-").isdigit():
            return int(word)
        if word in ("nan", "inf") or not word[:1].isalpha():
            return float(word)
        return None if word == "None" else word

    pairs = [pair.partition("=") for pair in text.split()]
    return {name: meant(word) for name, _, word in pairs}


CLEANERS: dict[str, Callable[[Any, str], Any]] = {
    "kind": lambda value, name: arguments.choice(value, name, tuple(KINDS)),
    "window": sizes,
    "stride": sizes,
    "padding": lambda value, _: arguments.padding(value),
    "output_size": _output_size,
    "dilation": sizes,
    "ceil_mode": arguments.flag,
    "axes": axes_or_names,
    "nan": lambda value, name: arguments.choice(value, name, ("propagate", "skip")),
    "return_indices": arguments.flag,
    "count_include_pad": arguments.flag,
    "divisor": _divisor,
    "dtype": _result_dtype,
    "p": norm_order,
    "border": _border,
    "cval": arguments.element,
    "min_count": lambda value, name: arguments.integer(value, name, 0),
    "empty": arguments.element,
    "ddof": _ddof,
    "q": _quantile,
    "method": lambda value, name: arguments.choice(value, name, _METHODS),
    "activation": lambda value, name: arguments.choice(value, name, tuple(ACTIVATIONS)),
}
