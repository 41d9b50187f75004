"""The native code of an operator's kernel, in LibTorch's boxed form: its arguments are a stack.

One kernel serves every operator, and reads what it must know from a `Signature`. It makes a key of
the arguments, finds the plan under that key, allocates the outputs and calls the native entry. On
a miss, and on any trouble, it hands the arguments to the operator's Python half instead, which
does the work or raises the right exception.
"""

import ctypes
import enum
import mmap
from collections.abc import Callable, Mapping

from poolkit._cpu.runtime import pages
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import (
    I32,
    I64,
    U8,
    Number,
    Type,
    Value,
    any_lane,
    compare,
    equal,
    minimum,
    select,
)
from poolkit._native import launches, lookup
from poolkit._native.function import Function, Record, Words, compiled, word_fields

from ._libtorch import ABI_VERSION

MAX_TENSORS = 16
"""An operator's tensor arguments, and also its outputs with the scratch, are at most this many."""

_MAX_KEY = 512
_LARGEST_ALIGNMENT = 16
_SCAN_BYTES = 64


class Kind(enum.IntEnum):
    """How an argument lies on the stack. One that is `OPTIONAL` too is null, or points to that."""

    SCALAR, TENSOR, INTEGERS, STRING = range(4)
    OPTIONAL = 4


class Signature(ctypes.Structure):
    """What the kernel knows of its operator.

    number: the first word of its keys.
    half: the name of its Python half, which takes the key first and gives a list of tensors.
    kinds, count: the `Kind` of each argument.
    results: how many tensors it returns, or 0 for a list of them.
    other_keys: 0 for a backend's kernel. A kernel higher up in the dispatcher serves only a first
        argument with none of these dispatch keys, of which no mode or derivative wants to know.
    keys_offset: where a `TensorImpl` has its dispatch keys.
    raise_keys, raise_tensor: the arguments of `raise_through`.
    """

    _fields_ = (
        ("half", ctypes.c_char_p),
        ("kinds", ctypes.POINTER(ctypes.c_int64)),
        *word_fields("number count results other_keys keys_offset raise_keys raise_tensor"),
    )


class _Tensor(ctypes.Structure):
    """A tensor argument's first element, its offset in elements, and its storage's bytes."""

    _fields_ = word_fields("data offset storage")


class Details(ctypes.Structure):
    """What a key's entry says beside its plan. `Input`s and then `Output`s follow it.

    owner: the address of a Python object that lives as long as the entry does.
    least, end: if `end` is not 0, the last input's integers must lie in that range.
    """

    _fields_ = word_fields("owner device_type gpu inputs outputs least end")


class Input(ctypes.Structure):
    """Which tensor argument it is, the bytes of an element, and the bytes that it spans."""

    _fields_ = word_fields("position itemsize extent")


class Output(ctypes.Structure):
    """A tensor to allocate; the last is the scratch. Its sizes and strides follow it."""

    _fields_ = word_fields("dtype extent rank")


def _nonzero(word: Value) -> Value:
    return compare("ne", word, 0)


def _nth(first: Value, layout: type[ctypes.Structure], number: Value) -> Record:
    return Record(first + number * ctypes.sizeof(layout), layout)


class _Asker:
    """Calls LibTorch's functions that answer through a pointer, and notes whether any failed."""

    def __init__(self, f: Function) -> None:
        self._f, self._answer, self._failures = f, f.words(1), f.words(1)
        self._failures[0] = 0

    def __call__(self, function: str, *arguments: Value | int) -> Value:
        self._answer[0] = 0  # an answer may be narrower than a word
        self.fail_if(_nonzero(self._f.status(function, *arguments, self._answer.address)))
        return self._answer[0]

    def fail_if(self, mask: Value) -> None:
        self._failures[0] += select(mask, 1, 0)

    @property
    def is_fine(self) -> Value:
        return equal(self._failures[0], 0)


def _each_argument(
    f: Function,
    stack: Words,
    signature: Record,
    on_kind: Mapping[Kind, Callable[[Value], object]],
    on_box: Callable[[Value], object],
) -> None:
    """`on_kind` for each argument that is there, and then `on_box` for each that is optional."""

    def visit(position: Value) -> None:
        kind, word = Words(signature.kinds)[position], stack[position]
        optional = kind >= int(Kind.OPTIONAL)
        with f.when(_nonzero(word) | (kind < int(Kind.OPTIONAL))):
            (value,) = f.choose(optional, lambda: (Words(word)[0],), lambda: (word,))
            for each, handle in on_kind.items():
                with f.when(equal(kind & int(Kind.OPTIONAL) - 1, int(each))):
                    handle(value)
        with f.when(optional):
            on_box(word)

    f.loop(0, signature.count, visit)


def _read(
    f: Function,
    stack: Value,
    signature: Value,
    key: Value,
    tensors: Value,
    more: Value,
    size: Value,
) -> Value:
    """Write the call's `_Tensor`s and its key, which takes in `size` `more` bytes.

    Give the key's length, or 0 if the call can have none.
    """
    ask, length, seen, low_bits = _Asker(f), f.words(1), f.words(1), f.words(1)
    length[0], seen[0], low_bits[0] = 0, 0, _LARGEST_ALIGNMENT

    def put(word: Value) -> None:
        Words(key)[minimum(length[0], _MAX_KEY - 1)] = word
        length[0] += 1

    def put_each(count: Value, word_at: Callable[[Value], Value]) -> None:
        put(count)
        with f.when(ask.is_fine):
            f.loop(0, count, lambda index: put(word_at(index)))

    def put_tensor(handle: Value) -> None:
        ask.fail_if(equal(ask("aoti_torch_is_defined", handle), 0))
        with f.when(ask.is_fine):
            for name in "dtype", "device_type", "device_index":
                put(ask(f"aoti_torch_get_{name}", handle))
            rank = ask("aoti_torch_get_dim", handle)
            for name in "sizes", "strides":
                put_each(rank, Words(ask(f"aoti_torch_get_{name}", handle)).__getitem__)
            tensor = _nth(tensors, _Tensor, seen[0])
            tensor.data = ask("torch_get_const_data_ptr", handle)
            tensor.offset = ask("aoti_torch_get_storage_offset", handle)
            tensor.storage = ask("aoti_torch_get_storage_size", handle)
            low_bits[0] |= tensor.data
            seen[0] += 1

    def put_integers(handle: Value) -> None:
        count = ask("torch_list_size", handle)
        put_each(count, lambda index: ask("torch_list_get_item", handle, index))

    def put_string(handle: Value) -> None:
        put_bytes(ask("torch_string_c_str", handle), ask("torch_string_length", handle))

    def put_bytes(text: Value, count: Value) -> None:
        put_each(count >> 3, lambda index: (Pointer.at(text) + 8 * index).load(I64))
        put_each(count & 7, lambda index: Pointer.at(text + (count & -8) + index).load(U8).to(I64))

    record = Record(signature, Signature)
    put(record.number)
    on_kind = {
        Kind.SCALAR: put,
        Kind.TENSOR: put_tensor,
        Kind.INTEGERS: put_integers,
        Kind.STRING: put_string,
    }
    present = f.words(1)
    present[0] = 0

    def note_presence(box: Value) -> None:
        present[0] = 2 * present[0] + select(_nonzero(box), 1, 0)

    _each_argument(f, Words(stack), record, on_kind, note_presence)
    put(present[0])
    put_bytes(more, size)
    put(low_bits[0] & -low_bits[0])
    return select(ask.is_fine & (length[0] <= _MAX_KEY), length[0], 0)


def _release(f: Function, stack: Value, signature: Value) -> None:
    """Free the arguments, which a boxed kernel owns."""

    def free_box(box: Value) -> None:
        with f.when(_nonzero(box)):
            f.invoke("delete_box", box)

    on_kind = {
        Kind.TENSOR: lambda handle: f.invoke("aoti_torch_delete_tensor_object", handle),
        Kind.INTEGERS: lambda handle: f.invoke("torch_delete_list", handle),
        Kind.STRING: lambda handle: f.invoke("torch_delete_string", handle),
    }
    _each_argument(f, Words(stack), Record(signature, Signature), on_kind, free_box)


def _strays(f: Function, data: Value, size: Value, details: Record, type: Type) -> Value:
    """Whether an integer within so many bytes is out of range. It uses signs, which SSE2 can."""
    least, last = details.least.to(type), minimum(details.end - 1, type.range[1]).to(type)

    def scan(first: Number, end: Value, vector: Type) -> Number:
        def step(at: Value, signs: State) -> State:
            index = (Pointer.at(data) + at).load(vector).wrapping()
            return (signs[0] | index - least | last - index,)

        (signs,) = f.fold(first, end, (f.constant(vector, 0),), step, vector.size)
        return any_lane(signs < 0) if vector.lanes > 1 else signs < 0

    whole = size & -_SCAN_BYTES
    strays: Value = scan(0, whole, type.times(_SCAN_BYTES // type.size)) | scan(whole, size, type)
    return strays


def _launch(
    f: Function, entry_address: Value, tensors: Value, handles: Value, alpha: Value, beta: Value
) -> Value:
    """Allocate the outputs and run the plan. Give their number, or 0 after undoing a failure."""
    entry, ask = Record(entry_address, lookup.Entry), _Asker(f)
    details, outputs = Record(entry.details, Details), Words(handles)
    frame, made, cursor = f.words(launches.ARRAYS + 2 * MAX_TENSORS), f.words(1), f.words(1)
    frame[launches.ALPHA], frame[launches.BETA], frame[launches.SCRATCH] = alpha, beta, 0
    inputs = entry.details + ctypes.sizeof(Details)

    def locate(number: Value) -> None:
        """Sharded training frees and shrinks the storage under its tensors."""
        wanted = _nth(inputs, Input, number)
        tensor = _nth(tensors, _Tensor, wanted.position)
        start = tensor.offset * wanted.itemsize
        ask.fail_if(equal(tensor.data, start) | (start + wanted.extent > tensor.storage))
        frame[launches.ARRAYS + number] = tensor.data

    def allocate(number: Value) -> None:
        output = Record(cursor[0], Output)
        sizes = Words(cursor[0] + ctypes.sizeof(Output))
        strides, is_scratch = sizes + output.rank, equal(number, details.outputs)
        cursor[0] = (strides + output.rank).address
        with f.when(ask.is_fine & (_nonzero(output.extent) | (number < details.outputs))):
            shape = output.rank, sizes.address, strides.address, output.dtype
            handle = ask("aoti_torch_empty_strided", *shape, details.device_type, details.gpu)
            with f.when(ask.is_fine):
                outputs[number], made[0] = handle, number + 1
                data = ask("aoti_torch_get_data_ptr", handle)
                slot = launches.ARRAYS + details.inputs + number
                frame[select(is_scratch, launches.SCRATCH, slot)] = data
                large = (details.gpu < 0) & (output.extent >= pages.LARGE)
                with f.when(large & _nonzero(f.imported("madvise"))):
                    page = data + (f.imported("page_bytes") - 1) & -f.imported("page_bytes")
                    f.invoke("madvise", page, data + output.extent - page, pages.MADV_HUGEPAGE)

    f.loop(0, details.inputs, locate)
    last, data = (
        _nth(inputs, Input, details.inputs - 1),
        frame[launches.ARRAYS + details.inputs - 1],
    )
    for type in I32, I64:
        with f.when(ask.is_fine & _nonzero(details.end) & equal(last.itemsize, type.size)):
            ask.fail_if(_strays(f, data, last.extent, details, type))
    made[0], cursor[0] = 0, _nth(inputs, Input, details.inputs).address
    f.loop(0, details.outputs + 1, allocate)
    (queue,) = f.choose(
        details.gpu < 0,
        lambda: (f.index(0),),
        lambda: (ask("aoti_torch_get_current_cuda_stream", details.gpu),),
    )
    with f.when(ask.is_fine):
        ask.fail_if(_nonzero(f.status("run", entry.table, frame.address, queue)))
    kept = select(ask.is_fine, details.outputs, 0)
    f.loop(kept, made[0], lambda n: f.invoke("aoti_torch_delete_tensor_object", outputs[n]))
    return kept


_ONE = 0x3FF0_0000_0000_0000  # the bits of 1.0


def _is_plain(f: Function, handle: Value, signature_address: Value) -> Value:
    """Whether nothing but autograd's reverse mode would see a tensor before its backend does."""
    signature, ask = Record(signature_address, Signature), _Asker(f)
    implementation = Words(handle)[0]
    keys = Words(implementation + signature.keys_offset)[0]
    with f.when(_nonzero(keys & signature.other_keys) | _nonzero(f.invoke("dispatch_mode_count"))):
        f.leave(f.index(0))
    return equal(ask("aoti_torch_is_defined", f.invoke("tangent", implementation, 0, handle)), 0)


def _needs_gradient(f: Function, handle: Value) -> Value:
    required = f.invoke("requires_grad", Words(handle)[0])
    return required & f.invoke("aoti_torch_grad_mode_is_enabled") & 1


def _is_unwatched(f: Function, handle: Value, signature: Value) -> Value:
    """Whether the dispatcher would do nothing more with a tensor before its backend's kernel."""
    with f.when(equal(f.invoke("is_plain", handle, signature), 0)):
        f.leave(f.index(0))
    return equal(f.invoke("needs_gradient", handle), 0)


def _call_python(
    f: Function, stack: Value, signature_address: Value, key: Value, length: Value, handles: Value
) -> Value:
    """Hand the arguments to Python. Give the number of outputs, which is 0 for an exception."""
    signature, ask = Record(signature_address, Signature), _Asker(f)
    longer, no_overload = f.words(signature.count + 1), f.words(1)
    longer[0], no_overload[0] = _listed(f, ask, Words(key), length), 0
    (longer + 1).copy_from(Words(stack), signature.count)
    arguments = signature.half, no_overload.address, longer.address, ABI_VERSION
    with f.when(_nonzero(f.status("torch_call_dispatcher", *arguments))):
        f.leave(f.index(0))
    count = ask("torch_list_size", longer[0])

    def take(index: Value) -> None:
        Words(handles)[index] = ask("torch_list_get_item", longer[0], index)

    f.loop(0, count, take)
    f.invoke("torch_delete_list", longer[0])
    return count


def _listed(f: Function, ask: _Asker, words: Words, count: Value) -> Value:
    handle = ask("torch_new_list_reserve_size", count)
    f.loop(0, count, lambda index: f.invoke("torch_list_push_back", handle, words[index]))
    return handle


def _serve(f: Function, key: Value, length: Value, tensors: Value, handles: Value) -> Value:
    """Run the plan that a key finds. Give the number of outputs, or 0 if Python must see to it."""
    slot = f.invoke("pin", key, length)
    with f.when(equal(slot, 0)):
        f.leave(slot)
    count = f.invoke("launch", lookup.entry_in(slot).address, tensors, handles, _ONE, 0)
    lookup.unpin(f, slot)
    return count


def buffers(f: Function) -> tuple[Words, Words, Words]:
    """Room on the stack for a key, the `_Tensor`s and the outputs' handles."""
    tensors = f.words(MAX_TENSORS * ctypes.sizeof(_Tensor) // 8)
    return f.words(_MAX_KEY), tensors, f.words(MAX_TENSORS)


def _kernel(f: Function, stack: Value, signature_address: Value, _: Value) -> None:
    signature, ask = Record(signature_address, Signature), _Asker(f)
    key, tensors, handles = buffers(f)
    length, count = f.words(1), f.words(1)
    length[0] = count[0] = 0
    (may_serve,) = f.choose(
        _nonzero(signature.other_keys),
        lambda: (f.invoke("is_unwatched", Words(stack)[0], signature_address),),
        lambda: (f.index(1),),
    )
    with f.when(_nonzero(may_serve)):
        length[0] = f.invoke("read", stack, signature_address, key.address, tensors.address, 0, 0)
        count[0] = f.invoke("serve", key.address, length[0], tensors.address, handles.address)
    with f.when(_nonzero(count[0])):
        f.invoke("release", stack, signature_address)
    with f.when(equal(count[0], 0)):
        arguments = stack, signature_address, key.address, length[0], handles.address
        count[0] = f.invoke("call_python", *arguments)
        with f.when(equal(count[0], 0)):
            f.jump("raise_through", signature.raise_keys, signature.raise_tensor, 0)
    with f.when(equal(signature.results, 0)):
        Words(stack)[0] = _listed(f, ask, handles, count[0])
    Words(stack).copy_from(handles, signature.results)


def _entry(f: Function, stack: Value, argument_count: Value, result_count: Value) -> None:
    f.jump("kernel", stack, f.imported("signature"), 0)


def parts(libtorch: Mapping[str, int]) -> dict[str, int]:
    """The addresses of LibTorch's functions, and of the native ones that call them."""
    imports = {
        **libtorch,
        "run": launches.entry(),
        "pin": lookup.pin(),
        "page_bytes": mmap.PAGESIZE,
    }
    watchers = _is_plain, _needs_gradient, _is_unwatched
    for emit in _read, _release, _launch, _serve, *watchers, _call_python, _kernel:
        imports[emit.__name__.strip("_")] = compiled(f"torch{emit.__name__}", emit, imports)
    return imports


def kernel_for(signature: Signature, libtorch: Mapping[str, int]) -> int:
    """The address of a boxed kernel. `signature` must outlive every call of it."""
    imports = {"kernel": parts(libtorch)["kernel"], "signature": ctypes.addressof(signature)}
    return compiled("torch", _entry, imports)
