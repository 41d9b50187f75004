"""The C functions, called from this process, whose Python the library joins."""

import ctypes
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_double, c_int, c_size_t, c_void_p

import numpy
import pytest
from support.descriptors import ANSWERS, check_row, expect, situation
from support.library import LibraryRunner, device

from poolkit import cudnn
from poolkit._library import planner
from poolkit.cudnn import api

ROWS = ANSWERS["pooling"] + ANSWERS["activation"]
KINDS = "Tensor", "Filter", "Pooling", "Activation"

MAX = cudnn.PoolingDescriptor("max", 1, (2, 2), 0, 2)
MEAN = cudnn.PoolingDescriptor(1, 1, (2, 2), 0, 2)
RELU = cudnn.ActivationDescriptor("relu")
X = numpy.arange(-48.0, 48.0, dtype="float32").reshape(2, 3, 4, 4)
Y = X[..., 1::2, 1::2].copy()


@pytest.mark.parametrize("first", range(21))
def test_recorded_results(lib, handle, first):
    rows, run = ROWS[first::21], LibraryRunner(lib, handle)
    assert len(rows) == 23
    assert sum(check_row(row, run) for row in rows) == 23 + sum("dx" in row for row in rows)


def test_recorded_output_sizes(lib):
    for row in ANSWERS["pooling"]:
        geometry = row["window"], row["padding"], row["stride"]
        _, pool = lib.operation(cudnn.PoolingDescriptor(row["mode"], 0, *geometry))
        x, dims = lib.tensor(numpy.empty(row["x_shape"])), (c_int * len(row["x_shape"]))()
        with expect(row.get("setup_status", "SUCCESS")):
            lib.GetPoolingNdForwardOutputDim(pool, x, len(dims), dims)
            assert [*dims] == row["output_dim"]


def kind_of(name):
    return next(kind for kind in KINDS if kind in name)


def test_recorded_setters(lib):
    rows = [row for row in ANSWERS["calls"] if "args" in row]
    assert len(rows) == 54
    for row in rows:
        value = lib.new(kind_of(row["call"]))
        with expect(row["status"]):
            getattr(lib, row["call"].removeprefix("cudnn"))(value, *row["args"])
        if "dims" in row:
            assert got(lib, "GetTensorNdDescriptor", value, 8)[2:] == [row["dims"], row["strides"]]
            assert got(lib, "GetTensorSizeInBytes", value) == [row["size_in_bytes"]]


def test_recorded_situations(lib, handle):
    rows = [row for row in ANSWERS["calls"] if "situation" in row]
    assert len(rows) == 10
    for row in rows:
        layer, right = (MAX, Y) if "Pooling" in row["call"] else (RELU, X.clip(0))
        x, y = situation(row["situation"], X.copy(), numpy.full_like(right, 7))
        with expect(row["status"]):
            lib.run(handle, layer, x, y)
        assert (y == (right if row["status"].endswith("SUCCESS") else 7)).all()


def got(lib, getter, *given):
    """What a getter writes through its pointers. Arrays are cut to what was written."""
    kinds = {"double": c_double, "size_t": c_size_t}
    outputs = [
        (c_int * 8)(*[-1] * 8) if "[" in each else kinds.get(each.split()[0], c_int)()
        for each in lib.prototypes[getter][1][len(given) :]
    ]
    getattr(lib, getter)(*given, *map(byref, outputs))
    return [[n for n in o if n != -1] if isinstance(o, ctypes.Array) else o.value for o in outputs]


def outcome(function, *values):
    try:
        result = function(*values)
    except cudnn.CudnnError as error:
        return error.status
    results = result if isinstance(result, list | tuple) else [result]
    return [list(each) if isinstance(each, tuple) else each for each in results]


def in_python(name):
    return getattr(api, name[0].lower() + name[1:])


@pytest.mark.parametrize("kind", KINDS)
def test_setters_and_getters_are_those_of_python(lib, kind):
    """Each drawn call has at most one bad argument, so the order of the checks does not matter."""
    names = [name for name in lib.prototypes if kind in name and "Forward" not in name]
    setters, getters = ([n for n in names if n.startswith(verb)] for verb in ("Set", "Get"))
    draw, seen = random.Random(0), set()

    def argument(parameter, is_odd):
        if "[" in parameter:
            values = [draw.randint(1, 5) for _ in range(9)]
            return [draw.choice([0, -1]), *values] if is_odd else values
        if "nbDims" in parameter:
            return draw.randint(0, 9) if is_odd else draw.randint(3, 5)
        usual = (1, 5) if parameter.startswith("int") else (0, 1)
        return draw.randint(-1, 14) if is_odd else draw.randint(*usual)

    for _ in range(60):
        ours, theirs = lib.new(kind), getattr(cudnn, f"{kind}Descriptor")()
        for setter in draw.choices(setters, k=3):
            parameters = lib.prototypes[setter][1][1:]
            odd = draw.randrange(2 * len(parameters))
            values = [argument(each, n == odd) for n, each in enumerate(parameters)]
            result = outcome(getattr(lib, setter), ours, *values)
            assert result == outcome(in_python(setter), theirs.value, *values), (setter, values)
            seen.add(result == [None])
            for getter in getters:
                asked = [draw.randint(0, 8)] if "Nd" in getter else []
                expected = outcome(in_python(getter), theirs.value, *asked)
                assert outcome(got, lib, getter, ours, *asked) == expected, (getter, values)
    assert seen == {True, False}


def test_every_flat_function_is_there(lib):
    flat = {n[0].upper() + n[1:] for n in api.__all__ if n[0].islower() and n != "check_status"}
    assert set(lib.prototypes) == flat | {"GetProperty", "GetLastErrorString"}


def test_versions_and_error_strings(lib):
    assert lib.raw.cudnnGetVersion() == api.getVersion()
    assert [got(lib, "GetProperty", part) for part in range(3)] == [[9], [19], [0]]
    for code in [*cudnn.Status, -1]:
        assert lib.raw.cudnnGetErrorString(code).decode() == api.getErrorString(code)
    assert lib.raw.cudnnGetProperty(3, byref(c_int())) == cudnn.Status.BAD_PARAM
    assert ThreadPoolExecutor(1).submit(lib.last_error).result() == ""
    assert (lib.last_error(), lib.last_error()) == ("type is 3, but must be 0 to 2", "")


def test_tensors_past_the_range_of_an_int(lib):
    tensor = lib.new("Tensor")
    lib.SetTensor4dDescriptor(tensor, 0, 0, 2, 1 << 12, 1 << 12, 1 << 12)
    with expect("NOT_SUPPORTED", "too large for an int"):
        got(lib, "GetTensor4dDescriptor", tensor)
    for size in 1 << 15, 1 << 30:
        with expect("NOT_SUPPORTED", r"2\*\*60 bytes"):
            lib.SetTensor4dDescriptor(tensor, 0, 0, size, size, size, size)
    assert got(lib, "GetTensorSizeInBytes", tensor) == [1 << 39]


def test_a_getter_refuses_any_null_pointer_and_writes_nothing(lib):
    values = {"Tensor": lib.tensor(X), "Filter": lib.new("Filter")}
    values |= dict(map(lib.operation, (MAX, RELU)))
    lib.SetFilterDescriptor(values["Filter"], 0, 1, 2, 3, 4)
    getters = [n for n in lib.prototypes if n.startswith("Get") and any(k in n for k in KINDS)]
    assert len(getters) == 12
    for getter in getters:
        given = [values[kind_of(getter)], *[values["Tensor"]] * ("Output" in getter)]
        given += [4] * ("Nd" in getter)
        count = len(lib.prototypes[getter][1]) - len(given)
        for null in range(count):
            outputs = numpy.full((count, 8), -1)
            pointers = [None if n == null else row.ctypes.data for n, row in enumerate(outputs)]
            with expect("BAD_PARAM", "null"):
                getattr(lib, getter)(*given, *pointers)
            assert (outputs == -1).all(), getter


@pytest.mark.parametrize("kind", KINDS)
def test_lifetimes(lib, kind):
    destroy = getattr(lib, f"Destroy{kind}Descriptor")
    with expect("BAD_PARAM", "null"):
        getattr(lib, f"Create{kind}Descriptor")(None)
    first = [lib.new(kind) for _ in range(3000)]
    for value in [*first, None]:
        destroy(value)
    second = [lib.new(kind) for _ in range(3000)]
    assert len({*first, *second}) == 6000
    for value in first[0], first[-1], 1, X.ctypes.data, lib.new(KINDS[KINDS.index(kind) - 1]):
        with expect("BAD_PARAM", "was it destroyed"):
            destroy(value)


@pytest.mark.parametrize("layer", [MAX, RELU], ids=["pooling", "activation"])
@pytest.mark.parametrize("is_forward", [True, False])
def test_each_bad_argument_of_a_warm_call_is_refused(lib, handle, layer, is_forward):
    y = Y if layer is MAX else X
    output = numpy.empty_like(y if is_forward else X)
    name, good = lib.arguments(handle, layer, *((X,) if is_forward else (y, y, X)), output)
    getattr(lib, name)(*good)
    output[...], gone = 7, lib.new("Tensor")
    lib.DestroyTensorDescriptor(gone)
    for at, parameter in enumerate(lib.prototypes[name][1]):
        bad = [None, 8]
        if "Descriptor_t" in parameter:
            bad += gone, handle, lib.new(kind_of(parameter))
        for value in bad:
            with expect("BAD_PARAM" if at else "NOT_INITIALIZED", ": ."):
                getattr(lib, name)(*good[:at], value, *good[at + 1 :])
    assert (output == 7).all()


def test_overlap_is_judged_on_every_call(lib, handle):
    memory = numpy.zeros(200, "float32")
    lib.run(handle, RELU, memory[:96].reshape(X.shape), memory[96:192].reshape(X.shape))
    for x, y in (0, 95), (95, 0), (1, 0):
        with expect("BAD_PARAM", "y shares memory with x"):
            lib.run(handle, RELU, *(memory[at : at + 96].reshape(X.shape) for at in (x, y)))
    pairs = numpy.stack([X, X], -1)
    lib.run(handle, RELU, pairs[..., 0], pairs[..., 1])
    assert (pairs == numpy.stack([X, X.clip(0)], -1)).all()


def test_an_averages_gradient_needs_neither_y_nor_x(lib, handle):
    for nulls in (3, 4, 7, 8), (4, 8), (8,):
        dx, dy = numpy.zeros_like(X), numpy.ones_like(Y)
        _, values = lib.arguments(handle, MEAN, Y, dy, X, dx)
        lib.PoolingBackward(*[None if at in nulls else v for at, v in enumerate(values)])
        assert (dx == 0.25).all()


def test_the_older_activation_calls_take_a_mode(lib, handle):
    x = numpy.array([[-1, numpy.nan, 2]], "float32")
    y, dx = numpy.empty_like(x), numpy.ones_like(x)
    lib.ActivationForward_v3(handle, 1, *lib.arguments(handle, RELU, x, y)[1][2:])
    lib.ActivationBackward_v3(handle, 1, *lib.arguments(handle, RELU, y, dx, x, dx)[1][2:])
    assert (y.tolist(), dx.tolist()) == ([[0, 0, 2]], [[0, 0, 1]])
    with expect("BAD_PARAM", "mode is 9"):
        lib.ActivationForward_v3(handle, 9, *lib.arguments(handle, RELU, x, y)[1][2:])


def test_handles_on_the_cpu(lib, handle):
    stream = c_void_p(5)
    lib.SetStream(handle, None)
    with expect("BAD_PARAM", "on the CPU"):
        lib.SetStream(handle, 1 << 20)
    lib.GetStream(handle, byref(stream))
    assert stream.value is None
    lib.Destroy(handle)
    with expect("NOT_INITIALIZED", "was it destroyed"):
        lib.GetStream(handle, byref(stream))
    with device("tpu"), expect("BAD_PARAM", "POOLKIT_DEVICE is 'tpu'"):
        lib.new("")


def test_a_warm_call_needs_no_python_and_a_failed_plan_is_a_status(lib, handle, monkeypatch):
    y = numpy.empty_like(Y)
    for _ in range(200):  # past the one look that a hot generic kernel gets
        lib.run(handle, MAX, X, y)
    monkeypatch.setattr(planner, "_check_and_publish", lambda call: 1 / 0)
    lib.run(handle, MAX, X + 1, y)
    assert (y == Y + 1).all()
    with expect("INTERNAL_ERROR", "ZeroDivisionError"):
        lib.run(handle, MAX, X[:, :1], y[:, :1])


def test_ctrl_c_while_planning_reaches_the_host(lib, handle, monkeypatch, request):
    # A run in the background starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupted(call):
        raise KeyboardInterrupt

    monkeypatch.setattr(planner, "_check_and_publish", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lib.run(handle, MAX, X[:, :1], Y.copy()[:, :1])
