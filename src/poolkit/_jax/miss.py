"""What the native handler asks of Python: a call that is not in the look-up table, or an error."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from poolkit._native import lookup
from poolkit._native.function import address_of, immortal, word_fields
from poolkit._plan import Plan
from poolkit._plans import device_at, plan_for
from poolkit._problem.arguments import check_like
from poolkit._problem.jobs import Job, Spec
from poolkit._problem.layout import dense_strides

from . import abi, description


class Call(ctypes.Structure):
    """One call of the handler.

    frame, gpu, stream: XLA's call frame, and where it runs. On a CPU these are -1 and 0.
    key, key_words: its key in the look-up table.
    words, align: the frame that a plan takes, and the alignment of all its addresses.
    scratch, scratch_bytes: the memory that it has for scratch.
    needed_bytes: what the plan needs, if it did not run for lack of scratch, and else 0.
    status, error: the driver's code for a launch, and the XLA error to return, or 0.
    answered: 0 if Python was not reached or did not finish. ctypes swallows an exception that
        escapes a callback, such as an untimely KeyboardInterrupt.
    """

    _fields_ = word_fields(
        "frame gpu stream key key_words words align scratch scratch_bytes needed_bytes "
        "status error answered"
    )


def dense_plan(job: Job, gpu: int | None, align: int) -> Plan:
    """The plan for row-major arrays, as XLA's are."""
    strides = [
        dense_strides(shape, range(len(shape)), dtype.size)
        for _, shape, dtype in (*job.inputs, *job.outputs)
    ]
    return plan_for(job, strides, gpu, align)


def _check_buffers(role: str, buffers: Sequence[Any], specs: Sequence[Spec]) -> None:
    if len(buffers) != len(specs):
        raise ValueError(f"the call has {len(buffers)} {role}, but its job has {len(specs)}")
    for buffer, (name, shape, dtype) in zip(buffers, specs, strict=True):
        given = abi.DTYPES.get(buffer.dtype, f"number {buffer.dtype} of XLA")
        check_like(name, given, buffer.dims[: buffer.rank], dtype.name, shape)


def _gpu(call: Call) -> int | None:
    return None if call.gpu < 0 else int(call.gpu)


def _serve(call: Call) -> None:
    frame = abi.Frame.from_address(call.frame)
    job = description.parse(abi.attribute(frame))
    inputs, (*outputs, scratch) = abi.buffers(frame)
    _check_buffers("inputs", inputs, job.inputs)
    _check_buffers("outputs", outputs, job.outputs)
    if (abi.DTYPES.get(scratch.dtype), scratch.rank) != ("uint8", 1):
        raise ValueError("the call's last result is its scratch, and must be a vector of uint8")
    plan = dense_plan(job, _gpu(call), call.align)
    table = plan.prepare(call.stream)
    # A long plan stays with Python, which runs it in bursts and so hears Ctrl-C.
    if not plan.is_long:
        lookup.publish(ctypes.string_at(call.key, 8 * call.key_words), table, (), plan)
    if plan.scratch > call.scratch_bytes:
        call.needed_bytes = plan.scratch
    else:
        plan.run([buffer.data for buffer in (*inputs, *outputs)], call.scratch, call.stream)


def _raise_fault(call: Call) -> None:
    if call.status:
        raise device_at(_gpu(call)).error(call.status)
    if _gpu(call) is None:
        raise MemoryError(f"there is no room for {call.needed_bytes} bytes of scratch")
    raise RuntimeError(
        f"the program has {call.scratch_bytes} bytes of scratch, but needs {call.needed_bytes} on "
        "this GPU: compile it in this process, or bring it here with jax.export"
    )


def _callback(function: Callable[[Call], None]) -> int:
    """The address of a C function that turns what `function` raises into the call's error."""

    def answer(address: int) -> None:
        call = Call.from_address(address)
        try:
            function(call)
        except BaseException as error:
            message = f"poolkit: {type(error).__name__}: {error}"
            call.error = abi.error(abi.Frame.from_address(call.frame), message)
        call.answered = 1

    return address_of(immortal(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(answer)))


IMPORTS = {"miss": _callback(_serve), "fault": _callback(_raise_fault)}
