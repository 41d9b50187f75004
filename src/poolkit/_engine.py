"""Runs a job on a framework's arrays: checks them, allocates, and calls the plan."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from ._arrays import Adapter, adapter_for
from ._arrays.base import Array
from ._plans import device_at, plan_for
from ._problem.arguments import check_like
from ._problem.bounded_cache import BoundedCache
from ._problem.dtypes import UINT8
from ._problem.jobs import Backward, Forward, Job, Spec
from ._problem.layout import Layout, Order, alignment, dense, same_places, share_memory
from ._problem.memo import cached_property
from ._problem.prologue import FusedBackward, FusedForward, vjp_gradients

if TYPE_CHECKING:
    from ._plan import Plan

_calls: BoundedCache[Hashable, "Call"] = BoundedCache(1024)
"""The memo of the fronts that call `run`."""


class Plans(dict[int, tuple["Plan", Callable[[], Array]]]):
    """For each alignment of a call's addresses, its plan and the allocator of its scratch.

    The last `fresh` arrays are newly allocated, so they are aligned whatever the others are.
    """

    def __init__(
        self, job: Job, layouts: Sequence[Layout], adapter: Adapter, gpu: int | None, fresh: int = 0
    ) -> None:
        self._job, self._strides = job, [layout.strides for layout in layouts]
        self._adapter, self._gpu, self._fresh = adapter, gpu, fresh

    def __missing__(self, align: int) -> tuple["Plan", Callable[[], Array]]:
        aligns = [align] * (len(self._strides) - self._fresh)
        aligns += [device_at(self._gpu).align] * self._fresh
        plan = plan_for(self._job, self._strides, self._gpu, aligns)
        scratch = dense((plan.scratch,), (0,), UINT8)
        return self.setdefault(align, (plan, self._adapter.allocator(scratch, self._gpu)))


class OverlapCheck:
    """Refuses an output that overlaps itself or an input. It is the last of the `layouts`.

    With `in_place` it may be exactly an input. An input whose layout is None is never read.
    """

    def __init__(
        self, names: Sequence[str], layouts: Sequence[Layout | None], in_place: bool
    ) -> None:
        *inputs, output = layouts
        assert output is not None
        if output.overlaps_itself:
            raise ValueError(
                f"{names[-1]} has shape {output.shape} and byte strides {output.strides}, "
                "but must not overlap itself"
            )
        self._names, self._in_place = names, in_place
        self._output, self._output_number = output, len(inputs)
        first, end = output.extent
        # How far from each input the output may start and still meet it.
        self._near = [
            (number, layout, range(layout.extent[0] - end + 1, layout.extent[1] - first))
            for number, layout in enumerate(inputs)
            if layout is not None
        ]

    def check(self, addresses: Sequence[int]) -> None:
        at = addresses[self._output_number]
        for number, layout, near in self._near:
            if at - addresses[number] in near:
                self._check_closely(self._names[number], layout, addresses[number], at)

    def _check_closely(self, name: str, layout: Layout, address: int, at: int) -> None:
        if self._in_place and address == at and same_places(layout, self._output):
            return
        if share_memory(layout, address, self._output, at):
            rule = "be exactly that tensor or not" if self._in_place else "not"
            raise ValueError(
                f"{self._names[-1]} shares memory with {name}, but must {rule} overlap it"
            )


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
        self.adapter = adapter = adapter_for(inputs[0])
        self.gpu = adapter.gpu(inputs[0])
        self.device = device_at(self.gpu)
        pairs = zip(job.inputs, inputs, strict=True)
        self.layouts = [self._checked(spec, array, spec.name) for spec, array in pairs]
        self.order = order = self.layouts[0].order if order is None else order
        fresh = [dense(spec.shape, order, spec.dtype) for spec in job.outputs[out is not None :]]
        if out is not None:
            self.layouts.append(self._checked(job.outputs[0], out, "out"))
        names = [*(spec.name for spec in job.inputs), "out"]
        if out is not None:
            self._overlap = OverlapCheck(names, self.layouts, job.in_place)
        self._locators = [
            *map(adapter.locator, self.layouts, names),
            *[adapter.address] * len(fresh),
        ]
        self.layouts += fresh
        self._allocators = [adapter.allocator(layout, self.gpu) for layout in fresh]
        self.plans = Plans(job, self.layouts, adapter, self.gpu, len(fresh))

    def _checked(self, spec: Spec, array: Array, name: str) -> Layout:
        layout = self.adapter.layout(array, name)
        check_device(self.adapter.gpu(array), name, self.gpu, self.job.inputs[0].name)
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
        adapter, gpu, align = self.adapter, self.gpu, 1
        outputs = [] if out is None else [out]
        for allocate in self._allocators:
            outputs.append(allocate())
        addresses = [*map(operator.call, self._locators, (*inputs, *outputs))]
        if out is not None:
            self._overlap.check(addresses)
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

    @cached_property
    def shortcut(self) -> Callable[[Array], Array] | None:
        """The call as a function from one NumPy array to another, which takes a third less time."""
        if len(self._allocators) > 1:
            return None
        (allocate,), (plan, allocate_scratch) = self._allocators, self.plans[1]
        address = self.adapter.address

        def run(x: Array) -> Array:
            y = allocate()
            if plan.scratch:
                scratch = allocate_scratch()
                plan.run((address(x), address(y)), address(scratch))
            else:
                plan.run((address(x), address(y)))
            return y

        return run


class Training:
    """A bound `Forward` that trains, and the calls of its gradient."""

    def __init__(self, forward: Call) -> None:
        assert isinstance(forward.job, Forward)
        self.forward, self.job = forward, forward.job
        self._gradient, self._order = Backward(self.job.problem), forward.order
        self._backwards: BoundedCache[Hashable, Call] = BoundedCache(16)
        # Where the residuals are, among x and the outputs.
        self.kept = self.job.residuals(0, range(1, len(forward.layouts)))

    def vjp(self, x: Array) -> tuple[Any, Callable[..., Array]]:
        """The results for an adopted `x`, and `backward(dy, *, out=None)`."""
        outputs, adapter = self.forward((x,)), self.forward.adapter
        arrays = x, *outputs
        residuals = [arrays[number] for number in self.kept]

        def backward(dy: Array, *, out: Array | None = None) -> Array:
            check_kind(adapter, dy, "dy", "x")
            inputs = [adapter.adopt(dy, "dy"), *residuals]
            return self.gradient_call(inputs, out)(inputs, out)[0]

        return self.job.results(outputs), backward

    def gradient_call(self, inputs: Sequence[Array], out: Array | None = None) -> Call:
        """The call that gives dx, from an adopted dy and the residuals."""
        adapter = self.forward.adapter
        key: Any = (*map(adapter.signature, inputs),)
        if out is not None:
            key = key, signature_of_out(adapter, out, "dy")
        call = self._backwards.get(key)
        if call is None:
            check_device(adapter.gpu(inputs[0]), "dy", self.forward.gpu, "x")
            call = self._backwards.keep(key, Call(self._gradient, inputs, out, self._order))
        return call

    def gradient_plan(self, align: int) -> "Plan":
        """The plan of the gradient for a dy that lies as y does."""
        x, y, *_ = layouts = self.forward.layouts
        dx = dense(x.shape, self._order, x.dtype)
        used = y, *[layouts[number] for number in self.kept], dx
        return plan_for(self._gradient, [each.strides for each in used], self.forward.gpu, align)


class Fused:
    """A bound `FusedForward`, and the calls of its gradient.

    Any input but x may lack dimensions of size 1, which moves none of its elements.
    """

    def __init__(
        self,
        job: FusedForward,
        inputs: Sequence[Array],
        out: Array | None = None,
        order: Order | None = None,
        bind: type[Call] = Call,
    ) -> None:
        self.job, self.forward = job, bind(job, expanded(job, inputs), out, order)
        self._backwards: BoundedCache[Hashable, Call] = BoundedCache(16)

    def vjp(self, inputs: Sequence[Array]) -> tuple[Any, Callable[..., Any]]:
        """The results for adopted inputs, and `backward(dy, *, out=None)`."""
        shapes, adapter = [each.shape for each in inputs[1:]], self.forward.adapter
        gradient, outputs = self.job.gradient(), self.forward(inputs)
        kept = self.job.kept(gradient, [*inputs, *outputs])

        def backward(dy: Array, *, out: Array | None = None) -> Any:
            check_kind(adapter, dy, "dy", "x")
            dx, *others = self.backward(gradient, [adapter.adopt(dy, "dy"), *kept], out)
            triples = zip(self.job.prologue.operands, others, shapes[: len(others)], strict=True)
            return vjp_gradients(
                dx, {spec.name: each.reshape(like) for spec, each, like in triples}
            )

        return self.job.results(outputs), backward

    def backward(
        self, gradient: FusedBackward, inputs: Sequence[Array], out: Array | None = None
    ) -> list[Array]:
        """The outputs of this job's `gradient`, from an adopted dy and what was kept."""
        adapter = self.forward.adapter
        key: Any = (gradient.of_operands, *map(adapter.signature, inputs))
        if out is not None:
            key = key, signature_of_out(adapter, out, "dy")
        call = self._backwards.get(key)
        if call is None:
            check_device(adapter.gpu(inputs[0]), "dy", self.forward.gpu, "x")
            call = Call(gradient, expanded(gradient, inputs), out, self.forward.order)
            self._backwards.keep(key, call)
        dx, *others = call(inputs, out)
        if 0 in dx.shape:
            for each in others:
                each[...] = 0
        return [dx, *others]

    def gradient_plan(self, align: int) -> "Plan":
        """The plan of the gradient for a dy that lies as y does."""
        forward, gradient = self.forward, self.job.gradient()
        y = forward.layouts[len(self.job.inputs)]
        fresh = [dense(spec.shape, forward.order, spec.dtype) for spec in gradient.outputs]
        used = y, *self.job.kept(gradient, forward.layouts), *fresh
        return plan_for(gradient, [each.strides for each in used], forward.gpu, align)


def expanded(job: Job, inputs: Sequence[Array]) -> list[Array]:
    """Views of a job's inputs, in which all but the first have the dimensions of size 1 too."""
    views = list(inputs)
    for number, (array, spec) in enumerate(zip(inputs, job.inputs, strict=True)):
        if number and [n for n in array.shape if n != 1] == [n for n in spec.shape if n != 1]:
            views[number] = array.reshape(spec.shape) if array.ndim != len(spec.shape) else array
    return views


def check_kind(adapter: Adapter, array: Any, name: str, like: str) -> None:
    if adapter_for(array) is not adapter:
        raise TypeError(
            f"{name} is a {type(array).__module__}.{type(array).__name__}, "
            f"but must be a {adapter.kind} as {like} is"
        )


def signature_of_out(adapter: Adapter, out: Any, like: str) -> Hashable:
    """The signature of an `out` that can be written, and is of the input's kind."""
    check_kind(adapter, out, "out", like)
    adapter.check_output(out, "out")
    return adapter.signature(out)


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
    key: Any = job, adapter, order, *map(adapter.signature, adopted)
    if out is not None:
        key += (signature_of_out(adapter, out, specs[0].name),)
    call = _calls.get(key) or _calls.keep(key, Call(job, adopted, out, order))
    return call(adopted, out, alpha, beta)
