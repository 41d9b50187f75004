"""The path of every forward and backward call.

What depends only on descriptors and layouts is checked once, and kept with the engine's plan.
What depends on addresses is checked each time.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from poolkit._arrays import Adapter
from poolkit._engine import OverlapCheck
from poolkit._problem.jobs import Blend, Job
from poolkit._problem.layout import Layout

from . import _arguments as arguments
from ._engine import Engine, Request
from ._errors import bad_param
from ._gpu import check_side, device_label
from ._handle import Handle
from ._memory import ADDRESSES, adapter_of, array_layout, check_holds
from ._resource import Resource
from ._tensors import BoundTensor, TensorDescriptor

Fields = TypeVar("Fields")

FORWARD, BACKWARD = ("x", "y"), ("y", "dy", "x", "dx")

_Tensor = tuple[Layout | None, Adapter, Any]
"""A tensor argument: its descriptor's layout if it has one, an adapter, and its memory."""


class Operation(Resource[Fields]):
    """A descriptor that can be run."""

    def get(self) -> Fields:
        """What was set, as a named tuple that `set(*fields)` accepts."""
        return self._get()

    @staticmethod
    def _job(fields: Fields, layouts: dict[str, Layout], blend: Blend) -> Job:
        """The job for tensors of one dtype, or an error if their shapes do not suit it."""
        raise NotImplementedError

    def _run(
        self, handle: Handle, names: tuple[str, ...], given: tuple[Any, ...], alpha: Any, beta: Any
    ) -> None:
        """Check and run a call. The last of the tensors is the output."""
        if not isinstance(handle, Handle):
            raise bad_param(f"handle is a {type(handle).__name__}, but must be a Handle")
        engine, fields = handle._get(), self._get()
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = arguments.real(alpha, "alpha"), arguments.real(beta, "beta")
        key: list[Any] = [fields, names, alpha == 1, beta == 0]
        tensors: list[_Tensor] = []
        memories, output = [], names[-1]
        try:
            for name, memory in zip(names, given, strict=True):
                described = None
                if type(memory) is BoundTensor:
                    described, memory = memory.descriptor._get(), memory.memory
                adapter = adapter_of(memory, name)
                if name is output:
                    adapter.check_output(memory, name)
                else:
                    memory = adapter.adopt(memory, name)
                key += described, adapter, adapter.signature(memory)
                tensors.append((described, adapter, memory))
                memories.append(memory)
        except (TypeError, ValueError) as error:
            raise bad_param(error) from None
        call = engine.calls.get(signature := tuple(key))
        if call is None:
            named = dict(zip(names, tensors, strict=True))
            call = _Call(engine, self, fields, named, Blend.of(alpha, beta))
            engine.calls.keep(signature, call)
        call.run(memories, handle._stream, alpha, beta)
        adapter.written(memory)


class _Call:
    """An operation on tensors of given kinds and layouts, checked and prepared."""

    def __init__(
        self,
        engine: Engine,
        operation: Operation[Fields],
        fields: Fields,
        tensors: dict[str, _Tensor],
        blend: Blend,
    ) -> None:
        self._gpu, self._names = engine.gpu, list(tensors)
        checked = {name: _checked(tensor, name, engine.gpu) for name, tensor in tensors.items()}
        layouts = {name: layout for name, (layout, _) in checked.items()}
        self._locators = [locator for _, locator in checked.values()]
        check_alike(layouts, "dtype")
        job = operation._job(fields, layouts, blend)
        # An average's backward pass reads dy alone, and callers pass dx itself for x.
        used = self._names if len(job.inputs) > 1 else (job.inputs[0].name, self._names[-1])
        kept_apart = [layout if name in used else None for name, layout in layouts.items()]
        self._overlap = arguments.with_status(OverlapCheck)(self._names, kept_apart, job.in_place)
        adapters = [adapter for _, adapter, _ in tensors.values()]
        self._bare = [number for number, adapter in enumerate(adapters) if adapter is ADDRESSES]
        self._adapter = next((adapter for adapter in adapters if adapter is not ADDRESSES), None)
        self._launch = engine.prepare(Request(fields, job, layouts, self._adapter))

    def run(self, memories: list[Any], stream: int | None, alpha: float, beta: float) -> None:
        gpu = self._gpu
        try:
            addresses = [*map(operator.call, self._locators, memories)]
            for number in self._bare:
                name, address = self._names[number], addresses[number]
                if address < arguments.NULL_PAGE:
                    raise bad_param(f"{name} is bound to address {address}, but must not be null")
                check_side(address, gpu, name)
            self._overlap.check(addresses)
        except ValueError as error:
            raise bad_param(error) from None
        if stream is None:
            stream = 0 if gpu is None or self._adapter is None else self._adapter.stream(gpu)
        self._launch(addresses, stream, alpha, beta)


def _checked(tensor: _Tensor, name: str, gpu: int | None) -> tuple[Layout, Callable[[Any], int]]:
    """The layout to run on, and how to find the address of any such tensor."""
    described, adapter, memory = tensor
    if adapter is ADDRESSES and described:
        return described, adapter.address
    layout = array_layout(memory, name)
    if adapter.gpu(memory) != gpu:
        here, there = device_label(adapter.gpu(memory)), device_label(gpu)
        raise bad_param(f"{name} is on {here}, but the handle is on {there}")
    if described:
        check_holds(layout, described, name)
    return described or layout, adapter.locator(layout, name)


def layout_of(tensor: Any, name: str) -> Layout:
    """The layout of a descriptor, a bound descriptor or an array."""
    if isinstance(tensor, BoundTensor):
        tensor = tensor.descriptor
    return tensor._get() if isinstance(tensor, TensorDescriptor) else array_layout(tensor, name)


def check_alike(layouts: dict[str, Layout], field: str) -> None:
    (first, wanted), *others = [(name, getattr(each, field)) for name, each in layouts.items()]
    for name, found in others:
        if found != wanted:
            raise bad_param(f"{name} has {field} {found}, but must have {first}'s, {wanted}")
