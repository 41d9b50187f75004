"""What the C library asks of Python: to check a new call, plan it, and publish it under its key."""

import contextlib
import ctypes
from typing import Any

from poolkit import cudnn
from poolkit._gpu.runtime import driver
from poolkit._ir.values import Value
from poolkit._native import launches, lookup
from poolkit._native.function import Function, compiled
from poolkit._plans import plan_for
from poolkit.cudnn import CudnnError, Status
from poolkit.cudnn._engine import Engine, Launch, Request
from poolkit.cudnn._gpu import scratch_pool
from poolkit.cudnn._handle import BorrowedHandle

from . import records
from .records import CPU, REASON_BYTES, Call, Details, Front, Key, Natives, Tensor


def _details(f: Function, slot: Value) -> Any:
    return lookup.entry_in(slot).details


def connect(address: int, fingerprint: str) -> None:
    """Fill the `Natives` at an address, for a library that was built with that fingerprint."""
    if fingerprint != records.fingerprint():
        raise RuntimeError(
            "this library was built for another version of poolkit: "
            "run `python -m poolkit build-library` again"
        )
    natives = Natives.from_address(address)
    natives.pin, natives.run = lookup.pin(), launches.entry()
    natives.details = compiled("library_details", _details, {})
    natives.unpin = compiled("library_unpin", lookup.unpin, {})


def _publish(call: Call, details: Details, plan: Any = None) -> None:
    key = ctypes.string_at(ctypes.addressof(call.key), 8 * call.key_words)
    lookup.publish(key, plan and plan.table, memoryview(bytes(details)).cast("q"), plan)


class _Publisher(Engine):
    """An engine that publishes the plan of a call that has passed its checks, and runs nothing."""

    name = "poolkit"

    def __init__(self, call: Call) -> None:
        super().__init__(None if call.key.gpu == CPU else call.key.gpu)
        self._call = call

    def prepare(self, request: Request) -> Launch:
        def publish(addresses: list[int], stream: int, alpha: float, beta: float) -> None:
            layouts, key, gpu = list(request.layouts.values()), self._call.key, self.gpu
            strides = [layouts[number].strides for number in request.operands]
            plan = plan_for(request.job, strides, gpu, key.align)
            table = ctypes.addressof(plan.prepare(stream))
            pool = int(scratch_pool(gpu)) if gpu is not None and plan.scratch else 0
            # The request may lack y and x, which a call in C always has places for.
            places = ("x", "y") if key.count == 2 else ("y", "dy", "x", "dx")
            names = list(request.layouts)
            operands = tuple([places.index(names[number]) for number in request.operands])
            _publish(self._call, Details(table, plan.scratch, pool, len(operands), operands), plan)

        return publish


def _operation(key: Key) -> cudnn.PoolingDescriptor | cudnn.ActivationDescriptor:
    pooling, activation = key.pooling, key.activation
    if pooling.axes:
        geometry = pooling.window, pooling.padding, pooling.stride
        per_axis = [values[: pooling.axes] for values in geometry]
        return cudnn.PoolingDescriptor(pooling.mode, pooling.nan, *per_axis)
    fields = activation.mode, activation.nan, activation.coef, activation.swish_beta
    return cudnn.ActivationDescriptor(*fields)


def _descriptor(tensor: Tensor) -> cudnn.TensorDescriptor:
    rank = tensor.rank
    return cudnn.TensorDescriptor(tensor.type, tensor.dims[:rank], tensor.strides[:rank])


def _check_and_publish(call: Call) -> None:
    key = call.key
    pairs = zip(key.operands[: key.count], call.addresses, strict=False)
    tensors = [_descriptor(operand.tensor).bind(address) for operand, address in pairs]
    operation, handle = _operation(key), BorrowedHandle(_Publisher(call), call.stream)
    method: Any = operation.forward if key.count == 2 else operation.backward
    with contextlib.ExitStack() as stack:
        if key.gpu != CPU:
            stack.enter_context(driver.current(key.gpu))
            stack.enter_context(driver.outside_captures())
        method(handle, *tensors, call.alpha, call.beta)


def plan(address: int) -> None:
    """Publish the `Call` at an address, or write in it why it is refused."""
    call = Call.from_address(address)
    try:
        _check_and_publish(call)
        return
    except CudnnError as error:
        status, reason = error.status, error.args[1]
    except MemoryError:
        status, reason = Status.INTERNAL_ERROR_HOST_ALLOCATION_FAILED, "no memory to plan the call"
    except ImportError as error:
        status, reason = Status.NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING, str(error)
    except Exception as error:
        status, reason = Status.INTERNAL_ERROR, f"{type(error).__name__}: {error}"
    call.status, call.reason = status, reason.encode(errors="replace")[: REASON_BYTES - 1]
    if call.key.front == Front.PRELOAD:
        _publish(call, Details())
