"""The repair of an operand's gradient that was summed window by window.

That order is the quick one, and among finite numbers only rounding tells it from a sum over the
elements. But an infinite element that wins two windows, whose gradients differ in sign, makes NaN.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import arithmetic, narrow, storage, widen
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import F64, Number, Value, all_of, is_nan, select
from poolkit._stencil.access import tap_weights
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Site
from poolkit._stencil.stencil import Dim

from .elementwise import Elementwise
from .max_derivatives import is_tap
from .prologue import OperandGradients

ARRAYS = "x", "gradient", "winners"


@dataclass(frozen=True)
class Recount(Elementwise):
    """A map over the results of `sums`. One that is NaN is summed again, element by element.

    dims: those that were summed over, with the strides of `ARRAYS`. The pooled ones go backward.
    """

    sums: OperandGradients
    dims: tuple[Dim, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        sums, dtype = self.sums, self.sums.transform.dtype
        assert sums.winners
        results = [Operand(each.name, storage(each.dtype), "update") for each in sums.outputs]
        pairs = zip(ARRAYS, (dtype, dtype, sums.winners), strict=True)
        arrays = [Operand(name, storage(each), "indexed") for name, each in pairs]
        return *results, *arrays, *[each for each in sums.operands if each.is_uniform]

    @property
    def largest_index(self) -> int:
        return 1 << 62

    def _locate(self, site: Site, name: str, at: Sequence[Number]) -> Pointer:
        pointer = site.pointer(name)
        for dim, position in zip(self.dims, at, strict=True):
            pointer = pointer.step(position, dim.strides[ARRAYS.index(name)])
        return pointer

    def _gathered(
        self, site: Site, element: list[Value], output: list[Number], tap: Number, total: State
    ) -> State:
        """`total` and an element's gradient from the outputs whose first coordinates are given."""
        if len(output) == len(self.dims):
            dtype, winners = self.sums.transform.dtype, self.sums.winners
            assert winners
            won = is_tap(self._locate(site, "winners", output).load(storage(winners)), tap)
            gradient = widen(self._locate(site, "gradient", output).load(storage(dtype)), dtype)
            return (total[0] + select(won, gradient, 0),)
        access, position = self.dims[len(output)].access, element[len(output)]
        if not access:
            return self._gathered(site, element, [*output, position], tap, total)
        pooled = sorted([d.access.pooled for d in self.dims if d.access], key=lambda p: p.rank)
        weight = tap_weights(pooled, "window")[[p.rank for p in pooled].index(access.pooled.rank)]

        def add(iteration: Value, before: State) -> State:
            source, own, valid = access.source_at(position, iteration, True)
            after = self._gathered(site, element, [*output, source], tap + own * weight, before)
            return (select(valid, after[0], before[0]),)

        return site.builder.fold(*access.loop_range(position, position), total, add)

    def _summed(self, site: Site, element: list[Value], totals: State) -> State:
        """`totals` with the terms of the elements whose first coordinates are given."""
        builder, dtype = site.builder, self.sums.transform.dtype
        if len(element) == len(self.dims):
            zero = builder.constant(arithmetic(dtype), 0)
            (gradient,) = self._gathered(site, element, [], 0, (zero,))
            x = widen(self._locate(site, "x", element).load(storage(dtype)), dtype)
            terms = self.sums.totals(self.sums.terms(gradient, x, site))
            pairs = zip(totals, self.sums.outputs, strict=True)
            return tuple(total + terms[output.name].to(F64) for total, output in pairs)

        def add(position: Value, totals: State) -> State:
            more = [*element, position]
            settled = all_of([is_nan(total) for total in totals])
            return builder.choose(settled, lambda: totals, lambda: self._summed(site, more, totals))

        return builder.fold(0, self.dims[len(element)].targets, totals, add)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        builder, outputs = site.builder, self.sums.outputs
        spoiled = [is_nan(widen(site.load(output.name), output.dtype)) for output in outputs]
        # A total that is NaN has no more to learn, so those that are not wanted start as that.
        starts = tuple(select(each, builder.constant(F64, 0), math.nan) for each in spoiled)
        settled = all_of([is_nan(total) for total in starts])
        totals = builder.choose(settled, lambda: starts, lambda: self._summed(site, [], starts))
        return {
            output.name: select(again, narrow(total, output.dtype), site.load(output.name))
            for output, again, total in zip(outputs, spoiled, totals, strict=True)
        }
