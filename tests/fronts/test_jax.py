"""JAX arrays, on the CPU and on a GPU, against `lax.reduce_window` and against NumPy arrays."""

import functools

import jax
import numpy
import pytest
from jax import lax
from jax import numpy as jnp
from support import cases
from support.checks import assert_same

import poolkit
from poolkit import Pool, _reference
from poolkit._problem.dtypes import FLOAT32, as_dtype


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    device = jax.devices(request.param)[0]
    with jax.default_device(device):
        yield device


def ties(seed, shape, dtype="float32"):
    return cases.values(seed, shape, as_dtype(dtype, "dtype"))


def distinct(seed, shape):
    return numpy.random.default_rng(seed).permutation(numpy.prod(shape)).reshape(shape) / 8


def same(actual, expected, exact=False):
    assert_same(numpy.asarray(actual), numpy.asarray(expected), exact)


def with_gradient(function):
    @jax.jit
    def both(x, dy):
        y, pull_back = jax.vjp(function, x)
        return y, *pull_back(dy)

    return both


REDUCERS = {"max": (-numpy.inf, lax.max), "min": (numpy.inf, lax.min), "sum": (0.0, lax.add)}
WINDOWS = [
    ((2, 3, 13, 12), (1, 1, 3, 3), (1, 1, 2, 2), ((0, 0), (0, 0), (1, 1), (1, 1))),
    ((2, 9, 10, 8), (1, 3, 2, 1), (1, 2, 2, 1), "SAME"),
    ((3, 40), (1, 5), (1, 1), "VALID"),
    ((20, 21), (9, 7), (1, 1), "SAME_LOWER"),
]


@pytest.mark.parametrize("kind", REDUCERS)
@pytest.mark.parametrize(("shape", "window", "stride", "padding"), WINDOWS)
def test_equals_reduce_window_and_its_gradient(device, kind, shape, window, stride, padding):
    def theirs(x):
        return lax.reduce_window(x, *REDUCERS[kind], window, stride, padding)

    pool = Pool(kind, window, stride, padding)
    x = jnp.asarray(distinct(0, shape), "float32")
    dy = jnp.asarray(ties(1, pool.output_shape(shape)))
    ours, expected = with_gradient(pool)(x, dy), with_gradient(theirs)(x, dy)
    for actual, wanted in zip(ours, expected, strict=True):
        assert actual.devices() == {device}
        same(actual, wanted, exact=True)


@pytest.mark.parametrize(
    ("pool", "dtype"),
    [
        (Pool("max", (3, 2), 2, 1, dilation=(2, 1), ceil_mode=True), "bfloat16"),
        (Pool("avg", (3, 3), 2, 1, count_include_pad=True), "float16"),
        (Pool("avg", (3, 3), 1, "same", nan="skip"), "float32"),
        (Pool("lp", (2, 3), p=3), "float32"),
        (Pool("max", output_size=(3, 4)), "float32"),
        (Pool("avg", output_size=(1, 1), dtype="float32"), "float16"),
    ],
    ids=str,
)
def test_vjp_equals_the_reference(device, pool, dtype):
    x = ties(2, (2, 3, 9, 11), dtype)
    if pool.nan == "skip":
        x[0, 0, 2:5, 3] = numpy.nan
    problem = pool._problem(x.shape, as_dtype(dtype, "dtype"))
    dy = ties(3, problem.out_shape, problem.result.name)
    y, backward = pool.vjp(jnp.asarray(x))
    same(y, _reference.forward(problem, x))
    same(backward(jnp.asarray(dy)), _reference.backward(problem, x, dy))


@pytest.mark.parametrize("axis", [0, 1, 3])
@pytest.mark.parametrize("pool", [Pool("max", (3, 3), 2, 1), Pool("lp", (2, 2))], ids=str)
def test_vmap_of_grad_is_one_call_a_pass(device, pool, axis):
    stacked = ties(4, (4, 3, 6, 8))
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: pool(x).sum()), in_axes=axis))
    x = jnp.moveaxis(stacked, 0, axis)
    problem = pool._problem(stacked.shape, FLOAT32)
    same(gradient(x), _reference.backward(problem, stacked, numpy.ones(problem.out_shape)))
    text = gradient.lower(x).as_text()
    assert text.count("custom_call @poolkit") in (1, 2)
    assert "while" not in text and "callback" not in text


def test_runs_in_order_with_the_rest_of_a_program(device):
    """Each pool reads what XLA has just been asked to write, on whatever stream that is."""

    def chain(pool, x):
        return lax.fori_loop(0, 20, lambda n, x: jnp.flip(pool(x * 0.5 + n), 1), x)

    def theirs(x):
        return lax.reduce_window(x, -numpy.inf, lax.max, (1, 3, 3), (1, 1, 1), "SAME")

    x = jnp.asarray(distinct(5, (8, 128, 128)), "float32")
    run = jax.jit(chain, static_argnums=0)
    same(run(Pool("max", (3, 3), 1, "same"), x), run(theirs, x), exact=True)


def test_unpool_inverts_and_has_a_gradient(device):
    x = ties(6, (3, 7, 8))
    pool = Pool("max", (3, 3), 2, 1, return_indices=True)
    y, indices = pool(x)
    restored, backward = poolkit.max_unpool_vjp(y, indices, (7, 8))
    on_device = pool(jnp.asarray(x))
    same(on_device[1], indices.astype("int32"))
    unpool = jax.vmap(functools.partial(poolkit.max_unpool, output_size=(7, 8)))
    actual = with_gradient(lambda y: unpool(y, on_device[1]))(on_device[0], jnp.asarray(x))
    same(actual[0], restored)
    same(actual[1], backward(x))


def test_an_empty_batch(device):
    x = jnp.zeros((0, 4, 4))
    assert jax.grad(lambda x: poolkit.max_pool(x, (2, 2)).sum())(x).shape == x.shape
    assert poolkit.avg_pool(x, (2, 2)).shape == (0, 2, 2)


def test_explain_names_the_device(device):
    text = Pool("max", (2, 2)).explain(jnp.zeros((8, 8)))
    assert "pass 1" in text and ("on cpu" if device.platform == "cpu" else "on cuda") in text


@pytest.mark.parametrize("kind", ["max", "sum"])
def test_forward_mode_and_second_derivatives(kind):
    def theirs(x):
        # JAX has no second derivative of a max over windows, so these windows are spelled out.
        return getattr(jnp, kind)(jnp.stack([x[:-2:2], x[1:-1:2], x[2::2]]), axis=0)

    def derivatives(pool, x):
        def loss(x):
            return (pool(x) ** 2).sum()

        return jax.jacfwd(pool)(x), jax.hessian(loss)(x), jax.jacrev(jax.grad(loss))(x)

    x, run = jnp.asarray(distinct(7, (9,)), "float32"), jax.jit(derivatives, static_argnums=0)
    for actual, expected in zip(run(Pool(kind, 3, 2), x), run(theirs, x), strict=True):
        same(actual, expected)


def test_a_gradient_passes_the_indices_by():
    pool = Pool("max", 2, return_indices=True)
    x = jnp.array([1.0, 4.0, 3.0, 2.0])
    (_, indices), backward = pool.vjp(x)
    assert indices.tolist() == [1, 2]
    assert backward(jnp.array([5.0, 6.0])).tolist() == [0, 5, 6, 0]
    loss = jax.checkpoint(lambda x: jnp.vdot(*pool(x)))
    assert jax.grad(loss)(x).tolist() == [0, 1, 2, 0]


def test_derivatives_that_no_kernel_gives_are_refused():
    x, norm = jnp.array([3.0, 4.0]), lambda x: poolkit.lp_pool(x, 2).sum()
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(norm, (x,), (x,))
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.hessian(norm)(x)


@pytest.mark.parametrize("x64", [False, True])
def test_wide_results_follow_x64(x64):
    bits = 64 if x64 else 32
    with jax.enable_x64(x64):
        x = jnp.array([200, 100, 3, 4], "uint8")
        total, mean = poolkit.sum_pool(x, 2), poolkit.avg_pool(x.astype("int32"), 2)
        indices = poolkit.max_pool(x, 2, return_indices=True)[1]
    assert (total.dtype, total.tolist()) == (f"uint{bits}", [300, 7])
    assert (mean.dtype, mean.tolist()) == (f"float{bits}", [150, 3.5])
    assert (indices.dtype, indices.tolist()) == (f"int{bits}", [0, 3])


def test_denormals_are_kept_and_xla_gets_its_mode_back():
    x = numpy.array([1, 3, 2, 2], "int32").view("float32")
    y, doubled = jax.jit(lambda x: (y := poolkit.sum_pool(x, 2), y * 2))(jnp.asarray(x))
    assert numpy.asarray(y).view("int32").tolist() == [4, 4]
    same(numpy.asarray(doubled).view("int32"), numpy.asarray(y * 2).view("int32"))


def test_runs_with_jit_disabled():
    with jax.disable_jit():
        assert poolkit.max_pool(jnp.array([1.0, 2.0]), [2]).tolist() == [2]


def test_bad_calls_are_named():
    x, pool = jnp.zeros(4), Pool("max", 2, return_indices=True)
    backward, stray = pool.vjp(x)[1], jnp.array([0, 9])
    huge = jax.ShapeDtypeStruct((1 << 16, 1 << 16), "int8")
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    checked = functools.partial(poolkit.max_unpool, output_size=4, check_indices=True)
    for error, message, call in [
        (TypeError, "out is given", lambda: pool(x, out=x)),
        (TypeError, "x's dtype is complex64", lambda: pool(x + 1j)),
        (ValueError, "window spans 5", lambda: poolkit.max_pool(x, 5)),
        (TypeError, "only floats have gradients", lambda: pool.vjp(x.astype(int))),
        (ValueError, r"dy has shape \(4,\)", lambda: backward(x)),
        (TypeError, "dy has dtype int32", lambda: backward(stray)),
        (TypeError, "must be a JAX array", lambda: backward(numpy.zeros(2, "float32"))),
        (ValueError, "set jax_enable_x64", lambda: jax.eval_shape(pool, huge)),
        (TypeError, "not symbols", lambda: jax.eval_shape(pool, symbolic)),
        (ValueError, "indices holds 9", lambda: checked(x[:2], stray)),
        (ValueError, "indices holds 9", lambda: jax.jit(lambda y: checked(y, stray))(x[:2])),
        (ValueError, "traced indices", lambda: jax.jit(checked)(x[:2], stray)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("transform", [jax.grad, jax.jit])
@pytest.mark.parametrize(("pool", "name"), [(poolkit.lp_pool, "p"), (poolkit.avg_pool, "divisor")])
def test_a_traced_option_is_refused_and_not_given_a_zero_gradient(transform, pool, name):
    x = jax.numpy.arange(4.0)
    with pytest.raises(TypeError, match=f"{name} is traced by JAX"):
        transform(lambda number: pool(x, 2, **{name: number}).sum())(2.0)
