"""The element types, one row each."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["float", "int", "uint", "bool"]
    bits: int
    mantissa: int = 0

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def largest(self) -> float:
        """The largest finite value."""
        if self.is_float:
            return math.ldexp(2 - 2.0**-self.mantissa, (1 << self.bits - self.mantissa - 2) - 1)
        return 1 if self.kind == "bool" else (1 << self.bits - (self.kind == "int")) - 1

    @property
    def lowest(self) -> float:
        """The lowest finite value."""
        return {"float": -self.largest, "int": -self.largest - 1}.get(self.kind, 0)

    @property
    def numpy(self) -> numpy.dtype[Any]:
        if self is BFLOAT16:
            import ml_dtypes

            bfloat16: numpy.dtype[Any] = numpy.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return numpy.dtype(self.name)


BOOL = DType("bool", "bool", 8)
INT8 = DType("int8", "int", 8)
INT16 = DType("int16", "int", 16)
INT32 = DType("int32", "int", 32)
INT64 = DType("int64", "int", 64)
UINT8 = DType("uint8", "uint", 8)
UINT16 = DType("uint16", "uint", 16)
UINT32 = DType("uint32", "uint", 32)
UINT64 = DType("uint64", "uint", 64)
FLOAT16 = DType("float16", "float", 16, mantissa=10)
BFLOAT16 = DType("bfloat16", "float", 16, mantissa=7)
FLOAT32 = DType("float32", "float", 32, mantissa=23)
FLOAT64 = DType("float64", "float", 64, mantissa=52)

DTYPES = {row.name: row for row in list(globals().values()) if isinstance(row, DType)}


def as_dtype(value: Any, argument: str) -> DType:
    """The row for a NumPy, JAX, CuPy or PyTorch dtype, a scalar type or a name."""
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in DTYPES:
        # A name may be in any letter case, but to NumPy the codes "b" and "B" differ.
        is_name = isinstance(value, str) and name.isalpha() and len(name) > 1
        try:
            name = numpy.dtype(name if is_name else value).name
        except (TypeError, ValueError):
            name = str(value)
    if name not in DTYPES:
        raise TypeError(f"{argument} is {name}, but must be one of {', '.join(DTYPES)}")
    return DTYPES[name]


def mean_dtype(dtype: DType) -> DType:
    """The type of a mean or a norm of `dtype` values."""
    if dtype.is_float:
        return dtype
    return FLOAT32 if dtype.bits <= 16 else FLOAT64


def sum_dtype(dtype: DType) -> DType:
    """The type of a sum of `dtype` values, as in NumPy."""
    if dtype.is_float:
        return dtype
    return UINT64 if dtype.kind == "uint" else INT64


def holds(dtype: DType, number: float) -> bool:
    """Whether the number is one of an integer type's, or rounds to a float that is as finite."""
    if dtype.is_float:
        return abs(number) <= dtype.largest or not math.isfinite(number)
    return dtype.lowest <= number <= dtype.largest and number == int(number)


def bits_of(number: float, dtype: DType) -> int:
    """The element nearest to a number that the dtype `holds`, read as an unsigned integer."""
    if dtype is BFLOAT16:  # without ml_dtypes, which PyTorch's users need not have
        single = bits_of(number, FLOAT32)
        return (single + 0x7FFF + (single >> 16 & 1)) >> 16
    return int(numpy.array(number, dtype.numpy).view(f"u{dtype.size}"))
