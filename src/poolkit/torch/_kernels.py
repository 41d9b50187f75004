"""An operator's native kernel, and its Python half that plans for it."""

import array
import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poolkit._engine import Call
from poolkit._native import lookup
from poolkit._native.function import immortal
from poolkit._problem.bounded_cache import BoundedCache
from poolkit._problem.dtypes import UINT8
from poolkit._problem.layout import Layout

from . import _boxed, _internals, _libtorch
from ._boxed import Kind
from ._index_check import IndexCheck

_LIBRARY = torch.library.Library("poolkit", "FRAGMENT")  # type: ignore[no-untyped-call]

_numbers = itertools.count(1)
_UNSEEN: Any = object()


class Bound(NamedTuple):
    """What an operator does for arguments of some sizes, strides and options.

    inputs: the positions of the call's inputs among the operator's tensor arguments.
    check: what the last input must pass before each run. Native code can do that on a CPU.
    """

    call: Call
    inputs: Sequence[int]
    check: IndexCheck | None = None


class Kernel:
    """Runs an operator. `bind` gives a `Bound` for its arguments, or None for `otherwise` to run.

    `parameters` are the schema's, and `results` is the number of tensors, or 0 for a list.
    `setting` gives whatever else `bind` depends on, which native code cannot see.
    """

    def __init__(
        self,
        name: str,
        parameters: Sequence[tuple[str, str]],
        results: int,
        bind: Callable[..., Bound | None],
        otherwise: Callable[..., Any] | None = None,
        setting: Callable[[], Hashable] | None = None,
    ) -> None:
        self._name, self._parameters, self._results = name, parameters, results
        self._bind, self._otherwise, self._setting = bind, otherwise, setting
        self._bound: BoundedCache[Hashable, Bound | None] = BoundedCache(1024)

    def in_python(self, *values: Any) -> Any:
        """The kernel for a PyTorch that cannot have native ones. It binds each call anew."""
        outputs = self._run([], *values)
        return outputs[0] if self._results == 1 else outputs

    @functools.cache  # noqa: B019 (kernels last as long as the process)
    def at_backend(self) -> int:
        """The address of the native kernel for the keys CPU and CUDA."""
        return self._native(self._run, ("CPU", "CUDA"), other_keys=0)

    @functools.cache  # noqa: B019
    def above_backend(self, key: str, watched: Callable[..., Any]) -> int:
        """The address of a native kernel for a higher dispatch key.

        It gives `watched` the calls that anything between that key and the backend must see.
        """

        def serve(words: list[int], *values: Any) -> Any:
            return self._run(words, *values) if words else _as_list(watched(*values))

        return self._native(serve, (key,), _internals.unusual_keys())

    def _native(self, serve: Callable[..., Any], keys: Sequence[str], other_keys: int) -> int:
        number, libtorch = next(_numbers), _libtorch.functions()
        assert libtorch is not None
        listed = ", ".join(f"{kind} {name}" for kind, name in self._parameters)
        half = f"_python{number}_{self._name.strip('_')}"
        _LIBRARY.define(f"{half}(int[] key, {listed}) -> Tensor[]")  # type: ignore[no-untyped-call]
        kernels = {"Autograd": torch.library.fallthrough_kernel}
        for key, kernel in (kernels | dict.fromkeys(keys, _catching(serve))).items():
            _LIBRARY.impl(half, kernel, key)  # type: ignore[no-untyped-call]
        kinds = [_kind_of(kind) for kind, _ in self._parameters]
        assert sum(kind & ~Kind.OPTIONAL == Kind.TENSOR for kind in kinds) <= _boxed.MAX_TENSORS
        signature = _boxed.Signature(
            f"poolkit::{half}".encode(),
            (ctypes.c_int64 * len(kinds))(*kinds),
            number,
            len(kinds),
            self._results,
            other_keys,
            _internals.keys_offset(),
            *_raiser(),
        )
        return _boxed.kernel_for(immortal(signature), libtorch)

    def _run(self, words: list[int], *values: Any) -> list[Tensor]:
        """Do a call in Python, and let the native kernel do the next one that has this key."""
        # A subclass or a mode could misstate a size, and the plan would serve every later call.
        with _internals.without_torch_function():
            return self._bind_and_run(words, values)

    def _bind_and_run(self, words: list[int], values: Sequence[Any]) -> list[Tensor]:
        key = *words, self._setting and self._setting()
        bound = self._bound.get(key, _UNSEEN)
        if bound is _UNSEEN:
            bound = self._bind(*values)
            if words:
                self._bound.keep(key, bound)
        if bound is None:
            assert self._otherwise is not None
            return _as_list(self._otherwise(*values))
        tensors = [value for value in values if isinstance(value, Tensor)]
        inputs = [tensors[position] for position in bound.inputs]
        if bound.check:
            bound.check(inputs[-1])
        outputs: list[Tensor] = bound.call(inputs)
        if words and not self._setting:
            publish(array.array("q", words).tobytes(), bound, outputs)
        return outputs


def _as_list(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _kind_of(schema_type: str) -> int:
    name = schema_type.removesuffix("?")
    kind = {"Tensor": Kind.TENSOR, "str": Kind.STRING}.get(name, Kind.SCALAR)
    if name.endswith("]"):
        kind = Kind.INTEGERS
    return kind | Kind.OPTIONAL if schema_type.endswith("?") else kind


def publish(key: bytes, bound: Bound, outputs: Sequence[Tensor], owner: object = None) -> None:
    """Let native code repeat a call that has just given these outputs, or views of all of them."""
    call, count = bound.call, len(bound.inputs)
    gpu, allowed = call.gpu, bound.check.allowed if bound.check else range(0)
    if allowed and (gpu is not None or call.layouts[count - 1].has_gaps):
        return
    # A key ends with the least alignment of any tensor, and does not say which one has it.
    plan = call.plans[min(array.array("q", key)[-1], call.device.align)][0]
    table = plan.prepare(0 if gpu is None else call.adapter.stream(gpu))
    if plan.is_long:
        return
    device_type = _libtorch.code_of("device_type_cpu" if gpu is None else "device_type_cuda")
    details = [id(owner), device_type, -1 if gpu is None else gpu, count, len(outputs)]
    details += allowed.start, allowed.stop
    for position, layout in zip(bound.inputs, call.layouts, strict=False):
        details += position, layout.dtype.size, layout.extent[1]
    layouts = [call.adapter.layout(each, "an output") for each in outputs]
    for layout in *layouts, Layout((plan.scratch,), (1,), UINT8):
        shape, strides, dtype = layout
        details += _libtorch.code_of(f"dtype_{dtype.name}"), layout.extent[1], len(shape)
        details += *shape, *[stride // dtype.size for stride in strides]
    lookup.publish(key, table, details, (plan, owner))


# An exception cannot cross LibTorch's C interface. So Python keeps it and gives no outputs, and the
# native kernel leaves for a C++ function that calls `_raise_kept` and lets exceptions through.

_kept = threading.local()


def _catching(serve: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    hidden = _internals.hidden_from_dynamo(lambda *values: serve(*values))

    def caught(*values: Any) -> list[Tensor]:
        try:
            # Hiding imports Dynamo, which takes seconds.
            return (hidden if "torch._dynamo" in sys.modules else serve)(*values)
        except BaseException as error:
            _kept.error = error
            return []

    return caught


def _raise_kept(_: Tensor) -> None:
    raise vars(_kept).pop("error", RuntimeError("poolkit's operator was interrupted"))


@functools.cache
def _raiser() -> tuple[int, int]:
    """The dispatch keys and the tensor with which `raise_through` reaches `_raise_kept`."""
    library = immortal(torch.library.Library("aten", "IMPL"))  # type: ignore[no-untyped-call]
    library.impl(_internals.RAISING_OPERATOR, _raise_kept, _internals.RAISING_KEY)
    return _internals.keys_of(_internals.RAISING_KEY), _libtorch.any_tensor()
