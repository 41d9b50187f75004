"""The native handler that XLA calls. With a plan in the look-up table, it runs no Python.

A call has one attribute, its job's description. Its arguments are the job's inputs, and its results
are the job's outputs and then an array of bytes for scratch. The key holds the description and
every buffer's dtype and shape, so a call finds only a plan that Python has checked against them.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import I32, Number, Value, ceil_div, compare, equal
from poolkit._native import launches, lookup
from poolkit._native.function import Function, Record, Words, address_of, compiled, immortal
from poolkit._problem.problem import MAX_RANK

from . import abi, gate, miss
from .miss import Call

_FRONT = 1000
_MOST_BUFFERS, _MOST_TEXT = 32, 2048
_KEY_WORDS = 6 + _MOST_TEXT // 8 + _MOST_BUFFERS * (2 + MAX_RANK)
_ALIGN = 16  # the most that XLA's allocator promises
_ONE = 0x3FF0_0000_0000_0000  # the bits of the double

_REFUSALS = immortal(
    {
        "stopped": abi.error_arguments(
            "poolkit did not run, since Python was interrupted or is exiting"
        ),
        "malformed": abi.error_arguments(
            f"poolkit: a call must have one string attribute of at most {_MOST_TEXT} bytes, "
            f"a result, and at most {_MOST_BUFFERS} buffers of at most {MAX_RANK} dimensions"
        ),
    }
)


def _is_set(word: Value) -> Number:
    return compare("ne", word, 0)


def _member(record: Any, name: str, layout: Any) -> Any:
    return Record(record.pointer(name).address, layout)


def _refusal(f: Function, frame: Any, name: str) -> Value:
    return f.invoke(Record(frame.api, abi.Api).XLA_FFI_Error_Create, f.imported(name))


def _ask(f: Function, frame: Any, layout: Any, **fields: Number) -> tuple[Value, Any]:
    """Call the function of XLA's that takes a `layout`. Gives its error, and the filled record."""
    question = f.record(layout)
    question.struct_size, question.extension_start = ctypes.sizeof(layout), 0
    question.ctx = frame.ctx
    for name, word in fields.items():
        setattr(question, name, word)
    name = f"XLA_FFI_{layout.__name__.removesuffix('_Args')}"
    return f.invoke(getattr(Record(frame.api, abi.Api), name), question.address), question


def _answer_query(f: Function, frame: Any, traits: int) -> None:
    """If XLA calls only to learn the handler's version and traits, tell it and leave."""
    extension = Record(frame.extension_start, abi.Extension)
    with f.when(_is_set(extension.address)), f.when(equal(extension.type, abi.METADATA)):
        metadata = Record(extension.metadata, abi.Metadata)
        version = _member(metadata, "api_version", abi.Version)
        version.struct_size, version.extension_start = ctypes.sizeof(abi.Version), 0
        version.major_version, version.minor_version = abi.VERSION
        metadata.traits = traits
        f.leave(f.index(0))


def _read_device(f: Function, frame: Any, call: Any) -> None:
    def answer(layout: Any) -> Any:
        error, question = _ask(f, frame, layout)
        with f.when(_is_set(error)):
            f.leave(error)
        return question

    call.gpu, call.stream = answer(abi.Ordinal).device_ordinal, answer(abi.Stream).stream


def _read_arrays(f: Function, frame: Any, call: Any) -> None:
    """Fill in the call's key, its addresses and its scratch, or leave if it is malformed."""

    def require(condition: Number) -> None:
        f.choose(condition, lambda: None, lambda: f.leave(_refusal(f, frame, "malformed")))

    arguments, results = _member(frame, "args", abi.Arguments), _member(frame, "rets", abi.Results)
    attributes = _member(frame, "attrs", abi.Attributes)
    inputs, count = arguments.size, arguments.size + results.size
    require(equal(attributes.size, 1) & (count > inputs) & (count <= _MOST_BUFFERS))
    require(equal(Pointer.at(attributes.types).load(I32), abi.STRING))
    text = Record(Words(attributes.attrs)[0], abi.Text)
    length = text.len
    require(length <= _MOST_TEXT)

    key, words = f.words(_KEY_WORDS), f.words(launches.ARRAYS + _MOST_BUFFERS)
    key[0], key[1], key[3], key[4], key[5] = _FRONT, call.gpu, inputs, count, length
    key[6 + length // 8] = 0  # the rest of the text's last word
    key.pointer(6).copy_from(Pointer.at(text.ptr), length)

    def read_buffer(number: Value, state: State) -> State:
        (address,) = f.choose(
            number < inputs,
            lambda: (Words(arguments.args)[number],),
            lambda: (Words(results.rets)[number - inputs],),
        )
        buffer, (end, address_bits) = Record(address, abi.Buffer), state
        rank, data = buffer.rank, buffer.data
        require(rank <= MAX_RANK)
        key[end], key[end + 1] = buffer.dtype, rank
        (key + (end + 2)).copy_from(Words(buffer.dims), rank)
        words[launches.ARRAYS + number] = data
        return end + 2 + rank, f.word(address_bits | data)

    end, bits = f.fold(0, count, (f.word(6 + ceil_div(length, 8)), f.word(_ALIGN)), read_buffer)
    key[2] = call.align = bits & -bits
    call.key, call.key_words, call.words = key.address, end, words.address
    words[launches.ALPHA], words[launches.BETA] = _ONE, 0
    # The last word is the scratch's length. Python refuses a call in which it is anything else.
    call.scratch, call.scratch_bytes = words[launches.ARRAYS + count - 1], key[end - 1]


def _in_python(f: Function, call: Any, callback: str) -> None:
    call.answered = 0
    f.invoke(callback, call.address)


def _attempt(f: Function, call: Any) -> None:
    """Run the plan, unless it needs more scratch: then say how much."""
    call.needed_bytes = 0
    slot = f.invoke("pin", call.key, call.key_words)

    def warm() -> None:
        table = lookup.entry_in(slot).table
        needed = Record(table, launches.Table).scratch

        def run() -> None:
            Words(call.words)[launches.SCRATCH] = call.scratch
            call.status = f.status("run", table, call.words, call.stream)

        f.choose(needed <= call.scratch_bytes, run, lambda: setattr(call, "needed_bytes", needed))
        lookup.unpin(f, slot)

    f.choose(_is_set(slot), warm, lambda: _in_python(f, call, "miss"))


def _attempt_with_host_memory(f: Function, frame: Any, call: Any) -> None:
    size = call.needed_bytes
    memory = f.invoke("PyMem_RawMalloc", size)
    with f.when(_is_set(memory)):
        call.scratch, call.scratch_bytes = memory, size
        _attempt(f, call)
        f.invoke("PyMem_RawFree", memory)


def _attempt_with_device_memory(f: Function, frame: Any, call: Any) -> None:
    """XLA's allocator works in stream order, so the memory can go back once the kernels queue."""
    size = call.needed_bytes
    call.error, memory = _ask(f, frame, abi.Allocate, size=size, alignment=_ALIGN, data=0)
    with f.when(equal(call.error, 0)):
        call.scratch, call.scratch_bytes = memory.data, size
        _attempt(f, call)
        error, _ = _ask(f, frame, abi.Free, size=size, data=memory.data)
        with f.when(equal(call.error, 0)):
            call.error = error


def emitter(on_gpu: bool, recorded: bool) -> Callable[[Function, Value], Value]:
    """What writes a handler. One that is `recorded` in command buffers cannot borrow memory."""

    def handle(f: Function, address: Value) -> Value:
        frame, call = Record(address, abi.Frame), f.record(Call)
        _answer_query(f, frame, abi.COMMAND_BUFFER_COMPATIBLE if recorded else 0)
        call.frame, call.gpu, call.stream = address, -1, 0
        call.status = call.error = call.answered = 0
        if on_gpu:
            _read_device(f, frame, call)
        _read_arrays(f, frame, call)

        def unexplained(fault: Value) -> Number:
            return _is_set(fault) & equal(call.error, 0) & _is_set(call.answered)

        # XLA flushes subnormals to zero, and poolkit's kernels keep them.
        with gate.if_open(f), f.in_float_mode(None):
            call.answered = 1
            _attempt(f, call)
            if not recorded:
                borrow = _attempt_with_device_memory if on_gpu else _attempt_with_host_memory
                with f.when(unexplained(call.needed_bytes)):
                    borrow(f, frame, call)
            with f.when(unexplained(f.word(call.status | call.needed_bytes))):
                _in_python(f, call, "fault")
        with f.when(equal(call.answered | call.error, 0)):
            call.error = _refusal(f, frame, "stopped")
        return f.word(call.error)

    return handle


@functools.cache
def imports() -> dict[str, int]:
    named = {"pin": lookup.pin(), "run": launches.entry(), **gate.IMPORTS, **miss.IMPORTS}
    named |= {name: ctypes.addressof(refusal) for name, refusal in _REFUSALS.items()}
    allocators = "PyMem_RawMalloc", "PyMem_RawFree"  # which need no GIL
    return named | {name: address_of(ctypes.pythonapi[name]) for name in allocators}


@functools.cache
def address(on_gpu: bool, recorded: bool) -> int:
    """The address of an `XLA_FFI_Handler`."""
    return compiled("xla", emitter(on_gpu, recorded), imports(), (on_gpu, recorded))
