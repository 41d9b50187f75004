"""Runs a job on a framework's arrays: checks them, allocates, and calls the plan."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from ._arrays import Adapter, adapter_for, device_at
from ._arrays.base import Array
from ._problem.arguments import check_like
from ._problem.bounded_cache import BoundedCache
from ._problem.dtypes import UINT8
from ._problem.jobs import Job, Spec
from ._problem.layout import Layout, Order, alignment, dense, share_memory
from ._problem.lock import GENERATING

if TYPE_CHECKING:
    from ._plan import Plan

_calls: BoundedCache[Hashable, "Call"] = BoundedCache(1024)


@functools.cache
def _planner() -> type["Plan"]:
    """Imported only now, so that importing poolkit is quick."""
    with GENERATING:
        from ._plan import Plan
    return Plan


class Plans(dict[int, tuple["Plan", Callable[[], Array]]]):
    """For each alignment of a job's addresses, its plan and the allocator of its scratch."""

    def __init__(
        self, job: Job, layouts: Sequence[Layout], adapter: Adapter, gpu: int | None
    ) -> None:
        self._job, self._strides = job, [layout.strides for layout in layouts]
        self._adapter, self._gpu = adapter, gpu

    def __missing__(self, align: int) -> tuple["Plan", Callable[[], Array]]:
        plan = _planner()(self._job, self._strides, device_at(self._gpu), align)
        scratch = dense((plan.scratch,), (0,), UINT8)
        return self.setdefault(align, (plan, self._adapter.allocator(scratch, self._gpu)))


class Call:
    """A job bound to the layouts of some adopted arrays; it runs on any others like them.

    New outputs lie in memory `order`, by default the first input's. `out` takes the first output.
    """

    def __init__(
        self,
        job: Job,
        inputs: Sequence[Array],
        out: Array | None = None,
        order: Order | None = None,
    ) -> None:
        self.job = job
        self._adapter = adapter = adapter_for(inputs[0])
        self._gpu = adapter.gpu(inputs[0])
        self.device = device_at(self._gpu)
        pairs = zip(job.inputs, inputs, strict=True)
        self.layouts = [self._checked(spec, array, spec.name) for spec, array in pairs]
        order = self.layouts[0].order if order is None else order
        fresh = [dense(spec.shape, order, spec.dtype) for spec in job.outputs[out is not None :]]
        if out is not None:
            self.layouts.append(layout := self._checked(job.outputs[0], out, "out"))
            if layout.overlaps_itself:
                raise ValueError(
                    f"out has shape {layout.shape} and byte strides {layout.strides}, "
                    "but must not overlap itself"
                )
        names = [*(spec.name for spec in job.inputs), "out"]
        self._locators = [
            *map(adapter.locator, self.layouts, names),
            *[adapter.address] * len(fresh),
        ]
        self.layouts += fresh
        self._allocators = [adapter.allocator(layout, self._gpu) for layout in fresh]
        self.plans = Plans(job, self.layouts, adapter, self._gpu)

    def _checked(self, spec: Spec, array: Array, name: str) -> Layout:
        layout = self._adapter.layout(array, name)
        check_device(self._adapter.gpu(array), name, self._gpu, self.job.inputs[0].name)
        check_like(name, layout.dtype, layout.shape, spec.dtype, spec.shape)
        return layout

    def __call__(
        self,
        inputs: Sequence[Array],
        out: Array | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        stream: int | None = None,
    ) -> list[Array]:
        adapter, gpu, align = self._adapter, self._gpu, 1
        outputs = [] if out is None else [out]
        for allocate in self._allocators:
            outputs.append(allocate())
        addresses = [*map(operator.call, self._locators, (*inputs, *outputs))]
        if out is not None:
            self._refuse_overlap(addresses)
            adapter.written(out)
        if gpu is not None:
            align = alignment(addresses, self.device.align)
            stream = adapter.stream(gpu) if stream is None else stream
        plan, allocate_scratch = self.plans[align]
        if plan.scratch:
            scratch = allocate_scratch()
            plan.run(addresses, adapter.address(scratch), stream or 0, alpha, beta)
        else:
            plan.run(addresses, 0, stream or 0, alpha, beta)
        return outputs

    def _refuse_overlap(self, addresses: list[int]) -> None:
        specs = self.job.inputs
        out = self.layouts[len(specs)], addresses[len(specs)]
        for spec, layout, address in zip(specs, self.layouts, addresses, strict=False):
            if (layout, address) == out and self.job.in_place:
                continue
            if share_memory(layout, address, *out):
                raise ValueError(f"out shares memory with {spec.name}, but must not overlap it")


def check_kind(adapter: Adapter, array: Any, name: str, like: str) -> None:
    if adapter_for(array) is not adapter:
        raise TypeError(
            f"{name} is a {type(array).__module__}.{type(array).__name__}, "
            f"but must be a {adapter.kind} as {like} is"
        )


def check_device(gpu: int | None, name: str, wanted: int | None, like: str) -> None:
    if gpu != wanted:
        here, there = (f"cuda:{n}" if n is not None else "the CPU" for n in (gpu, wanted))
        raise ValueError(f"{name} is on {here}, but must be on {there} as {like} is")


def run(
    job: Job,
    *inputs: Array,
    out: Array | None = None,
    order: Order | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> list[Array]:
    """The job's outputs, as arrays of its inputs' kind. See `Call`."""
    adapter, specs = adapter_for(inputs[0]), job.inputs
    adopted = []
    for spec, array in zip(specs, inputs, strict=True):
        check_kind(adapter, array, spec.name, specs[0].name)
        adopted.append(adapter.adopt(array, spec.name))
    if out is not None:
        check_kind(adapter, out, "out", specs[0].name)
        adapter.check_output(out, "out")
    arrays = adopted if out is None else [*adopted, out]
    key: Any = job, adapter, order, *map(adapter.signature, arrays)
    call = _calls.get(key) or _calls.keep(key, Call(job, adopted, out, order))
    return call(adopted, out, alpha, beta)
