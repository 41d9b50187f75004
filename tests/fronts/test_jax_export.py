"""Exported programs, and the descriptions of jobs that they hold."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy
import pytest
from support.checks import assert_same

import poolkit
from poolkit import Pool
from poolkit._jax import description, lowering, miss
from poolkit._problem.dtypes import FLOAT32, INT32
from poolkit._problem.jobs import Backward, Blend, Select
from poolkit._problem.unpool import Unpool

STORED = Path(__file__).parents[1] / "data" / "jax_export_v1.bin"
"""`exported().serialize()`, from JAX 0.10.2 and version 1 of the description."""

X = (numpy.arange(2 * 23 * 30, dtype="float32") * 37 % 1381).reshape(2, 23, 30)
WIDE = Pool("max", (9, 9), 1, "same")
PEAKS = Pool("max", (3, 2), 2, 1, dilation=(2, 1), ceil_mode=True, return_indices=True)
POOLS = [
    WIDE,
    Pool("avg", (3, 3), 2, [(1, 2), (0, 1)], count_include_pad=True, nan="skip"),
    Pool("avg", 3, axes=1, divisor=0.5),
    Pool("lp", (2, 3), p=numpy.inf),
    Pool("min", output_size=(4, None)),
    Pool("sum", 4, axes=2, dtype="float16"),
]


def program(x):
    """Every kind of job, and every option of a pool."""
    results = []
    for pool in POOLS:
        y, backward = pool.vjp(x)
        results += [y, backward(y * 0 + 1)]
    y, indices = PEAKS(x)
    if isinstance(x, numpy.ndarray):
        restored, backward = poolkit.max_unpool_vjp(y, indices, x.shape[1:])
        return [*results, restored, backward(x), WIDE(x)]
    restored, backward = jax.vjp(lambda y: poolkit.max_unpool(y, indices, x.shape[1:]), y)
    return [*results, restored, *backward(x), jax.jvp(WIDE, (x,), (x,))[1]]


def exported():
    return jax.export.export(jax.jit(program), platforms=["cpu", "cuda"])(X)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def x(request):
    device = jax.devices(request.param)[0]
    with jax.default_device(device):
        yield jax.device_put(X, device)


@pytest.mark.parametrize("source", ["new", "stored"])
def test_an_export_gives_what_numpy_arrays_do(x, source):
    pytest.importorskip("flatbuffers")
    data = exported().serialize() if source == "new" else bytearray(STORED.read_bytes())
    call = jax.jit(jax.export.deserialize(data).call)
    for _ in range(2):
        for actual, expected in zip(call(x), program(X), strict=True):
            assert actual.devices() == x.devices()
            assert_same(numpy.asarray(actual), expected)


def test_an_export_borrows_its_scratch_and_has_a_gradient(x):
    job = Backward(WIDE._problem(X.shape, FLOAT32))
    assert miss.dense_plan(job, None, 1).scratch > 1
    call = jax.export.export(jax.jit(WIDE), platforms=["cpu", "cuda"])(X).call
    for _ in range(2):
        y, backward = jax.vjp(call, x)
        assert_same(numpy.asarray(backward(y)[0]), WIDE.vjp(X)[1](WIDE(X)))


def test_a_job_with_an_option_that_the_text_lacks_is_not_described():
    with pytest.raises(NotImplementedError, match="cannot hold"):
        description.describe(replace(WIDE._forward(X.shape, FLOAT32), blend=Blend.ADD))


def call(attributes, inputs, results, scratch=((1,), "uint8")):
    results = [jax.ShapeDtypeStruct(*each) for each in [*results, scratch]]
    function = jax.ffi.ffi_call(lowering.EXPORTED_TARGET, results)
    return jax.jit(lambda *inputs: function(*inputs, **attributes))(*inputs)[0].tolist()


def refused(message):
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


TEXT = description.describe(Pool("max", 2)._forward((4,), FLOAT32))
UNPOOL = description.describe(Unpool((2, 2), (0, 1), (4, 4), FLOAT32, INT32))
FOUR, TWO = numpy.arange(4, dtype="float32"), ((2,), "float32")


def edited(text=TEXT, **fields):
    return json.dumps(json.loads(text) | fields)


DAMAGED = {
    "Expecting": TEXT[:-1],
    "not a mapping": "[1]",
    "needs a later release": edited(version=2),
    "job is 'print'": edited(job="print"),
    "unexpected keyword": edited(more=1),
    "shape is": edited(shape=[-4]),
    "dtype is 'object'": edited(dtype="object"),
    "result is 'int8'": edited(result="int8"),
    "indices is 'float32'": edited(indices="float32"),
    "sum pooling has none": edited(indices="int32", pool={"kind": "sum", "window": 2}),
    "stride is 0": edited(pool={"kind": "max", "window": 2, "stride": 0}),
    "the window spans 5": edited(pool={"kind": "max", "window": 5}),
    "only floats have gradients": edited(dtype="int8", result="int8", train=True),
    "must ascend": edited(UNPOOL, axes=[1, 0]),
    "has only 2 axes": edited(UNPOOL, axes=[0, 2]),
    "one entry for each": edited(UNPOOL, output_size=[4]),
    "must be int32 or int64": edited(UNPOOL, indices="int8"),
    "not valid": "[" * 2000,
    "at most 2048 bytes": TEXT + " " * 2048,
    "one string attribute": numpy.int32(1),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_description_is_an_error(message):
    with refused(message):
        call({"job": DAMAGED[message]}, [FOUR], [TWO])


def test_buffers_that_do_not_match_a_warm_description_are_an_error():
    job = {"job": TEXT}
    assert call(job, [FOUR], [TWO]) == [1, 3]
    for message, *arguments in [
        (r"x has shape \(2,\)", job, [FOUR[:2]], [TWO]),
        ("x has dtype int8", job, [FOUR.astype("int8")], [TWO]),
        ("x has dtype number 15", job, [FOUR + 1j], [TWO]),
        (r"y has shape \(1,\)", job, [FOUR], [((1,), "float32")]),
        ("has 2 inputs", job, [FOUR, FOUR[:2]], []),
        ("has 0 outputs", job, [FOUR], []),
        ("vector of uint8", job, [FOUR], [TWO], ((0, 9), "uint8")),
        ("at most 32 buffers", job, [FOUR] * 31, [TWO]),
        ("at most 32 dimensions", job, [FOUR.reshape(4, *[1] * 32)], [TWO]),
        ("one string attribute", {}, [FOUR], [TWO]),
    ]:
        with refused(message):
            call(*arguments)


@pytest.mark.parametrize("winner", [-(1 << 31), -2, 4, (1 << 31) - 1])
def test_winners_outside_their_windows_read_nothing(winner):
    job = Select(Pool("max", output_size=2)._problem((4,), FLOAT32))
    winners = numpy.full(2, winner, "int32")
    assert call({"job": description.describe(job)}, [FOUR + 1, winners], [TWO]) == [0, 0]
