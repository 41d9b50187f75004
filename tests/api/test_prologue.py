"""`scale`, `shift` and `activation` through the public functions, on each kind of array."""

import json
import pickle
from pathlib import Path

import numpy
import pytest
from api.common import equal, problem_of, sample
from robustness import scripts
from support import prologues

import poolkit
from poolkit import Pool

WINDOW_CASES = json.loads((Path(__file__).parents[1] / "data" / "window_cases.json").read_text())
FUSED_CASES = [case for case in WINDOW_CASES if "activation" in case["kwargs"]]


class Numpy:
    put = get = staticmethod(numpy.asarray)
    trains = True


class Cupy(Numpy):
    def __init__(self):
        cupy = pytest.importorskip("cupy")
        self.put, self.get = cupy.asarray, cupy.asnumpy


class Jax(Numpy):
    def __init__(self):
        self.put = pytest.importorskip("jax").numpy.asarray


class Dask(Numpy):
    trains = False

    def __init__(self):
        dask = pytest.importorskip("dask.array")
        self.put = lambda array: dask.from_array(array, [max(n // 2, 1) for n in array.shape])


@pytest.fixture(params=[Numpy, Jax, Dask, pytest.param(Cupy, marks=pytest.mark.gpu)])
def arrays(request):
    if request.param is Jax:
        with pytest.importorskip("jax").enable_x64():
            yield Jax()
    else:
        yield request.param()


def test_recorded_cases(arrays):
    for case in FUSED_CASES:

        def array(nested, dtype=case["dtype"]):
            return numpy.array(nested, object).astype("float64").astype(dtype)

        options, expect = dict(case["kwargs"], return_indices=True), case["expect"]
        operands = {name: arrays.put(array(options.pop(name))) for name in ("scale", "shift")}
        x = arrays.put(array(case["x"]))
        y, indices = getattr(poolkit, case["fn"])(x, **options, **operands)
        found = {"y": y, "indices": indices}
        if "dx" in expect and arrays.trains:
            _, backward = Pool("max", **options).vjp(x, **operands)
            gradients = backward(arrays.put(numpy.ones(y.shape, case["dtype"])))
            found |= zip(("dx", "dscale", "dshift"), gradients, strict=True)
        for name, actual in found.items():
            equal(
                arrays.get(actual), array(expect[name], "int64" if name == "indices" else x.dtype)
            )
    assert len(FUSED_CASES) == 6


@pytest.mark.parametrize(
    ("pool", "shapes"),
    [
        (Pool("max", (3, 3), 2, 1, activation="relu"), {"scale": (6, 1, 1), "shift": (6, 1, 1)}),
        (Pool("avg", output_size=(2, 1), activation="silu"), {"scale": (), "shift": (4, 6, 1, 1)}),
        (Pool("lp", 2, axes=1, nan="skip"), {"shift": (9, 1)}),
        (Pool("min", (2, 2), activation="relu6"), {}),
    ],
    ids=["max", "avg", "lp", "min"],
)
def test_results_and_gradients(arrays, pool, shapes):
    x = sample((4, 6, 9, 8))
    operands = {name: sample(shape, seed=len(shape)) for name, shape in shapes.items()}
    problem, given = (
        problem_of(pool, x),
        {n: arrays.put(numpy.asarray(a)) for n, a in operands.items()},
    )
    y = arrays.get(pool(arrays.put(x), **given))
    prologues.check_results(problem, pool.activation, x, operands, y)
    if arrays.trains:
        trained, backward = pool.vjp(arrays.put(x), **given)
        equal(arrays.get(trained), y)
        dy = sample(y.shape, seed=1)
        dx, dscale, dshift = (
            backward(arrays.put(dy)) if given else (backward(arrays.put(dy)), None, None)
        )
        found = {"scale": dscale, "shift": dshift}
        found = {name: arrays.get(each) for name, each in found.items() if each is not None}
        assert found.keys() == operands.keys()
        prologues.check_gradients(problem, pool.activation, x, operands, dy, arrays.get(dx), found)


def test_operands_may_be_numbers(arrays):
    x = sample((3, 8))
    y = poolkit.max_pool(arrays.put(x), 2, scale=-2, shift=numpy.float32(0.5))
    equal(arrays.get(y), poolkit.max_pool(x * -2 + 0.5, 2))


def test_an_empty_batch_gives_gradients_of_zero(arrays):
    x, ones = arrays.put(sample((0, 3, 8))), arrays.put(numpy.ones((3, 1), "float32"))
    pool = Pool("max", (2,), activation="relu")
    assert arrays.get(pool(x, scale=ones)).shape == (0, 3, 4)
    if arrays.trains:
        y, backward = pool.vjp(x, scale=ones, shift=ones)
        dx, dscale, dshift = map(arrays.get, backward(y))
        assert dx.shape == x.shape and not dscale.any() and not dshift.any()


@pytest.mark.parametrize("name", ["max", "min", "avg", "sum", "lp", "adaptive_max", "adaptive_avg"])
def test_every_function_takes_them(name):
    x, function = sample((3, 8)), getattr(poolkit, f"{name}_pool")
    scale, out = sample((3, 2), seed=1)[:, :1], numpy.empty((3, 2), "float32")
    size = (2,) if name.startswith("adaptive") else (4,)
    assert function(x, size, scale=scale, shift=[[1.0]], activation="relu", out=out) is out
    equal(out, function(numpy.maximum(x * scale + 1, 0), size))


def test_gradients_do_not_depend_on_the_threads():
    rng, threads = numpy.random.default_rng(0), poolkit.get_num_threads()
    x, scale = (rng.standard_normal(shape, "float32") for shape in [(8, 16, 96, 96), (16, 1, 1)])
    y, backward = Pool("max", (3, 3), 2, 1, activation="relu").vjp(x, scale=scale, shift=scale)
    runs = []
    try:
        for count in 1, 3:
            poolkit.set_num_threads(count)
            runs.append([each.tobytes() for each in backward(y)])
    finally:
        poolkit.set_num_threads(threads)
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale": numpy.ones(8)}, ValueError, r"scale has shape \(8,\).* 1 along pooled axis 1"),
        ({"shift": numpy.ones((2, 1))}, ValueError, r"shift has shape \(2, 1\).* must broadcast"),
        ({"shift": numpy.ones((1, 3, 1))}, ValueError, "must broadcast"),
        (
            {"scale": numpy.ones((3, 1), int)},
            TypeError,
            "scale has dtype int64, but must be a float",
        ),
        ({"scale": True}, TypeError, "scale has dtype bool"),
        ({"activation": "gelu"}, ValueError, "activation is 'gelu', but must be one of 'relu'"),
    ],
)
def test_bad_arguments(options, error, message):
    out = numpy.full((3, 4), 99, "float32")
    with pytest.raises(error, match=message):
        poolkit.max_pool(sample((3, 8)), (2,), out=out, **options)
    assert (out == 99).all()


def test_integers_have_no_prologue(arrays):
    with pytest.raises(TypeError, match="x has dtype int32, but must be a float if activation is"):
        poolkit.max_pool(arrays.put(sample((3, 8), "int32")), 2, activation="relu")


def test_out_must_not_overlap_an_operand():
    out = numpy.ones((3, 4), "float32")
    with pytest.raises(ValueError, match="out shares memory with scale"):
        poolkit.max_pool(sample((3, 8)), (2,), scale=out[:, :1], out=out)


def test_a_pool_keeps_its_activation():
    pool = Pool("max", (2,), activation="relu")
    assert pickle.loads(pickle.dumps(pool)) == pool != Pool("max", (2,))
    assert repr(pool) == "Pool('max', window=(2,), activation='relu')"


def test_explain_shows_the_prologue(arrays):
    x, scale = arrays.put(sample((4, 6, 8))), arrays.put(sample((6, 1)))
    text = Pool("max", (2,), activation="tanh").explain(x, scale=scale, backward=True)
    assert "transformed_extremum" in text and "operand_gradients" in text


def test_dask_takes_numpy_operands():
    x, scale = sample((5, 9)), sample((5, 1), seed=1)
    y = poolkit.max_pool(Dask().put(x), (3,), 2, scale=scale)
    equal(y.compute(), poolkit.max_pool(x * scale, (3,), 2))


def test_jax_transforms():
    jax = pytest.importorskip("jax")
    x, scales = jax.numpy.asarray(sample((3, 8))), jax.numpy.asarray(sample((2, 3, 1), seed=1))

    def fused(x, scale):
        return poolkit.max_pool(x, (3,), 2, scale=scale, activation="relu").sum()

    def apart(x, scale):
        return poolkit.max_pool(jax.nn.relu(x * scale), (3,), 2).sum()

    for wanted in 0, (0, 1):
        batched = [jax.jit(jax.vmap(jax.grad(f, wanted), (None, 0))) for f in (fused, apart)]
        jax.tree.map(equal, *[gradient(x, scales) for gradient in batched])
    exported = jax.export.export(jax.jit(jax.grad(fused, 1)))(x, scales[0])
    equal(exported.call(x, scales[0]), jax.grad(apart, 1)(x, scales[0]))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(fused, (x, scales[0]), (x, scales[0]))


def test_jax_shards_the_operands_gradients(tmp_path):
    pytest.importorskip("jax")
    code = """
    import jax, numpy, poolkit
    from jax.sharding import AxisType, PartitionSpec as P

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    x, scale = (numpy.cos(numpy.arange(n, dtype="float32")) for n in (192, 6))
    x, scale = x.reshape(4, 6, 8), scale.reshape(6, 1)

    def pool(x, scale):
        return poolkit.max_pool(x, (2,), scale=scale, activation="relu")

    def gradients(function, x, scale):
        return jax.grad(lambda *each: function(*each).sum(), (0, 1))(x, scale)

    expected = gradients(pool, *jax.device_put((x, scale)))
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (AxisType.Explicit,))):
        mapped = jax.shard_map(pool, in_specs=(P("i"), P()), out_specs=P("i"))
        for function, spec in (pool, P("i")), (pool, P(None, "i")), (mapped, P("i")):
            found = gradients(function, jax.device_put(x, spec), jax.device_put(scale, P()))
            print(all(numpy.allclose(*pair, atol=1e-5) for pair in zip(found, expected)))
    """
    assert scripts.finish(scripts.start(tmp_path, code)).split() == ["True"] * 3


@pytest.mark.parametrize(
    "options", [{"window": 2, "stride": 3, "dilation": 3}, {"output_size": 2}], ids=str
)
def test_an_infinite_element_wins_windows_that_barely_meet(options):
    x, scale = numpy.zeros((1, 7), "float32"), numpy.ones((1, 1), "float32")
    x[0, 3] = numpy.inf
    _, backward = poolkit.Pool("max", axes=1, **options).vjp(x, scale=scale)
    assert backward(numpy.array([[2, -1]], "float32"))[1] == numpy.inf
