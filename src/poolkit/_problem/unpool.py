"""Unpooling: values go back to the places that their indices name."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from .axis import MAX_VOLUME
from .dtypes import INT32, INT64, DType, as_dtype
from .jobs import Job, Spec, with_batch
from .problem import MAX_RANK


@dataclass(frozen=True)
class Unpool(Job):
    """y and indices, both of `shape` -> x, whose dimensions `dims` (ascending) have `sizes`.

    Indices are flat over those dimensions of x, and any out of range is skipped. Where several
    name one place, the last in row-major order has it. All other places hold 0.
    """

    shape: tuple[int, ...]
    dims: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: DType
    index_dtype: DType

    @staticmethod
    def of(y: Any, indices: Any, sizes: Mapping[int, int]) -> "Unpool":
        """The job for arrays of any framework, given the size of each pooled dimension."""
        dims = tuple(sorted(sizes))
        return Unpool(
            tuple(y.shape),
            dims,
            tuple([sizes[dim] for dim in dims]),
            as_dtype(y.dtype, "y's dtype"),
            as_dtype(indices.dtype, "indices' dtype"),
        )

    @property
    def out_shape(self) -> tuple[int, ...]:
        sizes = dict(zip(self.dims, self.sizes, strict=True))
        return tuple([sizes.get(dim, size) for dim, size in enumerate(self.shape)])

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return Spec("y", self.shape, self.dtype), Spec("indices", self.shape, self.index_dtype)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec("x", self.out_shape, self.dtype),)

    def batched(self, dim: int, size: int) -> Self:
        shape, dims = with_batch(self.shape, self.dims, dim, size)
        job = replace(self, shape=shape, dims=dims)
        job.check()
        return job

    def tangent(self) -> Job:
        return self

    def transposed(self) -> Job:
        return UnpoolBackward(self)

    def check(self) -> None:
        """Refuse what has nothing to unpool, or numbers that could overflow an offset."""
        if self.index_dtype not in (INT32, INT64):
            raise TypeError(f"indices has dtype {self.index_dtype}, but must be int32 or int64")
        if len(self.shape) > MAX_RANK:
            raise ValueError(f"y has {len(self.shape)} dimensions, but the limit is {MAX_RANK}")
        for dim, size in zip(self.dims, self.sizes, strict=True):
            if self.shape[dim] < 1 or size < 1:
                raise ValueError(
                    f"y has shape {self.shape} and output_size is {self.sizes}, "
                    f"but pooled axis {dim} must not be empty"
                )
        if max(math.prod(self.sizes), math.prod(self.out_shape)) >= MAX_VOLUME:
            raise ValueError(
                f"output_size is {self.sizes} for y of shape {self.shape}, "
                "but the output must have fewer than 2**60 elements"
            )

    def check_indices(self, extremes: Iterable[int]) -> None:
        """Refuse an index out of range, -1 aside, given the extremes of all."""
        places = math.prod(self.sizes)
        for index in extremes:
            if not -1 <= index < places:
                raise ValueError(
                    f"indices holds {index}, but for output_size {self.sizes} "
                    f"each must be from 0 to {places - 1}, or -1 to be skipped"
                )


@dataclass(frozen=True)
class UnpoolBackward(Job):
    """dx and indices -> dy.

    Of the sources that name one place, only the last reached x and has a gradient. PyTorch gives
    it to `every_source`.
    """

    unpool: Unpool
    every_source: bool = False

    @property
    def inputs(self) -> tuple[Spec, ...]:
        unpool = self.unpool
        return Spec("dx", unpool.out_shape, unpool.dtype), unpool.inputs[1]

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec("dy", self.unpool.shape, self.unpool.dtype),)

    def batched(self, dim: int, size: int) -> Self:
        return replace(self, unpool=self.unpool.batched(dim, size))

    def tangent(self) -> Job:
        return self

    def transposed(self) -> Job:
        if self.every_source:
            raise NotImplementedError("no unpooling adds up the sources that name one place")
        return self.unpool
