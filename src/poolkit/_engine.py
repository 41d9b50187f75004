"""Runs a job on a framework's arrays: checks them, allocates, and calls the plan."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from ._arrays import Adapter, adapter_for, device_at
from ._arrays.base import Array
from ._problem.dtypes import UINT8
from ._problem.jobs import Job, Spec
from ._problem.layout import Layout, Order, alignment, dense, share_memory
from ._problem.lock import GENERATING
from ._problem.recent import Recent

if TYPE_CHECKING:
    from ._plan import Plan

_calls: Recent[Hashable, "Call"] = Recent(1024)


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
        self.layouts += fresh
        self._allocators = [adapter.allocator(layout, self._gpu) for layout in fresh]
        self._plans: dict[int, tuple[Plan, Any]] = {}

    def _checked(self, spec: Spec, array: Array, name: str) -> Layout:
        first = self.job.inputs[0].name
        layout, gpu = self._adapter.layout(array, name), self._adapter.gpu(array)
        if gpu != self._gpu:
            here, there = (f"cuda:{n}" if n is not None else "the CPU" for n in (gpu, self._gpu))
            raise ValueError(f"{name} is on {here}, but must be on {there} as {first} is")
        if layout.dtype is not spec.dtype:
            raise TypeError(f"{name} has dtype {layout.dtype}, but must have dtype {spec.dtype}")
        if layout.shape != spec.shape:
            raise ValueError(f"{name} has shape {layout.shape}, but must have shape {spec.shape}")
        return layout

    def plan(self, align: int) -> tuple["Plan", Any]:
        """The plan for addresses of that alignment, and the allocator of its scratch."""
        with GENERATING:  # imported only now, so that importing poolkit is quick
            from ._plan import Plan

        plan = Plan(self.job, [layout.strides for layout in self.layouts], self.device, align)
        scratch = dense((plan.scratch,), (0,), UINT8)
        self._plans[align] = plan, self._adapter.allocator(scratch, self._gpu)
        return self._plans[align]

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
        addresses = [*map(adapter.address, (*inputs, *outputs))]
        if out is not None:
            self._refuse_overlap(addresses)
            adapter.written(out)
        if gpu is not None:
            align = alignment(addresses, self.device.align)
            stream = adapter.stream(gpu) if stream is None else stream
        plan, allocate_scratch = self._plans.get(align) or self.plan(align)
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
            if (layout, address) == out and getattr(self.job, "in_place", False):
                continue
            if share_memory(layout, address, *out):
                raise ValueError(f"out shares memory with {spec.name}, but must not overlap it")


def check_kind(adapter: Adapter, array: Any, name: str, like: str) -> None:
    if adapter_for(array) is not adapter:
        raise TypeError(
            f"{name} is a {type(array).__module__}.{type(array).__name__}, "
            f"but must be a {adapter.kind} as {like} is"
        )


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
