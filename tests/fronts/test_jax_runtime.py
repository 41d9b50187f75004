"""The FFI handler's dealings with XLA: its ABI, errors, caches, several devices and exit."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax import numpy as jnp

import poolkit
from poolkit._cpu import targets
from poolkit._ir import compiler
from poolkit._jax import abi, gate, handler
from poolkit._plan import Plan


def python(code, *arguments, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_functions_lie_where_the_installed_header_has_them():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    names = re.findall(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", header)
    fields = abi.Api.create_error, abi.Api.get_stream, abi.Api.get_ordinal
    numbers = [(field.offset - fields[0].offset) // 8 for field in fields]
    assert [names[n] for n in numbers] == ["Error_Create", "Stream_Get", "DeviceOrdinal_Get"]


def test_the_gate_compiles_for_arm():
    target = next(each for each in targets.TARGETS if each.name == "neon")
    assert "fpcr" in compiler.to_assembly(gate.source("gate", target.triple), target).lower()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def pooling(request):
    """A compiled call, which must still work after the test."""
    x = jax.device_put(jnp.array([1.0, 2.0]), jax.devices(request.param)[0])

    def call():
        return poolkit.max_pool(x, 2).tolist()

    assert call() == [2]
    yield call
    assert call() == [2]


def raising(error):
    def function(*_):
        raise error

    return function


# JAX raises the error of a call that it has made before as a ValueError.
XLA_ERRORS = jax.errors.JaxRuntimeError, ValueError


@pytest.mark.parametrize("error", [MemoryError("no room"), KeyboardInterrupt("stop")], ids=repr)
def test_an_exception_in_the_handler_is_an_xla_error(pooling, monkeypatch, error):
    monkeypatch.setattr(Plan, "run", raising(error))
    with pytest.raises(XLA_ERRORS, match=f"poolkit: {type(error).__name__}: {error}"):
        pooling()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_so_is_one_that_escapes_it(pooling, monkeypatch):
    monkeypatch.setattr(Plan, "run", raising(MemoryError()))
    monkeypatch.setattr(abi, "error", raising(KeyboardInterrupt()))
    with pytest.raises(XLA_ERRORS, match="poolkit did not run"):
        pooling()


def test_a_program_from_another_process_is_refused(pooling, monkeypatch):
    monkeypatch.setattr(handler, "_jobs", {})
    handler._plans.clear()
    with pytest.raises(XLA_ERRORS, match="lowered in another process"):
        pooling()


def test_a_plan_never_runs_with_too_little_scratch(pooling, monkeypatch):
    for plan in handler._plans.values():
        monkeypatch.setattr(plan, "scratch", 1 << 30)
    with pytest.raises(XLA_ERRORS, match="bytes of scratch"):
        pooling()


CACHED = """
import sys, jax, numpy, poolkit
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
x = jax.device_put(numpy.array([1, 4, 3, 2], "float32"))
results = {kind: poolkit.Pool(kind, 2)(x).tolist() for kind in sys.argv[1:]}
assert results == {"max": [4, 3], "min": [1, 2]}, results
print(sum(hits))
"""


def test_programs_from_the_persistent_cache_stay_right_in_any_order(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert python(CACHED, "max", "min", **settings) == ["0"]
    assert python(CACHED, "min", "max", **settings) == ["2"]


EXITING = """
import atexit

@atexit.register
def last():
    print(steps(x, 3)[0, 0])
    steps(x, 20_000)

import jax, poolkit
x, pool = jax.numpy.ones((256, 256)), poolkit.Pool("max", (3, 3), 1, 1)
steps = jax.jit(lambda x, count: jax.lax.fori_loop(0, count, lambda _, x: pool(x), x))
steps(x, 100)
"""


def test_exit_functions_may_pool_and_leave_a_program_running():
    assert python(EXITING) == ["1.0"]


REFUSED_BY_XLA = """
import jax, poolkit

def refuse(*_, **__):
    raise RuntimeError("refused")

register, jax.ffi.register_ffi_target = jax.ffi.register_ffi_target, refuse
for _ in range(3):
    try:
        poolkit.max_pool(jax.numpy.ones(2), 2)
    except RuntimeError as error:
        print(error)
jax.ffi.register_ffi_target = register
print(poolkit.max_pool(jax.numpy.ones(2), 2)[0])
"""


def test_a_handler_that_failed_to_register_is_tried_again_and_the_process_exits():
    assert python(REFUSED_BY_XLA) == ["refused"] * 3 + ["1.0"]


SHARDED = """
import jax, numpy, poolkit
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
x = numpy.arange(64, dtype="float32").reshape(4, 4, 4)
pool = poolkit.Pool("max", (2, 2))
expected = pool.vjp(x)[1](pool(x))
gradient = jax.grad(lambda x: (pool(x) ** 2).sum() / 2)
for kind in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((2,), ("b",), axis_types=(kind,))
    with jax.set_mesh(mesh):
        for spec in P(None, "b"), P("b"):
            sharded = jax.device_put(x, NamedSharding(mesh, spec))
            print((jax.jit(gradient)(sharded) == expected).all())
mapped = jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=P("b"), out_specs=P("b")))
print((mapped(sharded) == expected).all())
print("all-gather" not in mapped.lower(sharded).compile().as_text())

def place(indices):
    placed = poolkit.max_unpool(jax.numpy.ones(1), indices, 2)
    return jax.lax.psum(placed, "b")

indices = jax.device_put(numpy.array([0, 1], "int32"), NamedSharding(mesh, P("b")))
summed = jax.jit(jax.shard_map(place, mesh=mesh, in_specs=P("b"), out_specs=P()))
print(summed(indices).tolist() == [1, 1])
"""


def test_sharded_arrays():
    assert python(SHARDED, JAX_NUM_CPU_DEVICES="2") == ["True"] * 7


UNEVEN = """
import jax, numpy, poolkit
from jax.sharding import AxisType, PartitionSpec as P
jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2))
x = numpy.arange(48, dtype="float32").reshape(4, 12)

def check(vjp, x, spec, out_spec):
    y, backward = vjp(x)
    sharded_y, sharded_backward = vjp(jax.device_put(x, spec))
    dx = sharded_backward(sharded_y)
    print(numpy.allclose(sharded_y, y) and numpy.allclose(dx, backward(y)))
    print((jax.typeof(sharded_y).sharding.spec, jax.typeof(dx).sharding.spec) == (out_spec, spec))

check(poolkit.Pool("max", (4,)).vjp, x, P("a", "b"), P("a", None))
check(poolkit.Pool("avg", (2,)).vjp, x, P("a", "b"), P("a", "b"))
check(poolkit.Pool("lp", (2,)).vjp, x, P(None, ("a", "b")), P(None, None))

def unpool(y):
    indices = numpy.tile(numpy.arange(12, dtype="int32"), (4, 1))
    if not isinstance(y, jax.Array):
        return poolkit.max_unpool_vjp(y, indices, (13,))
    indices = jax.device_put(indices, y.sharding)
    restored, pull_back = jax.vjp(lambda y: poolkit.max_unpool(y, indices, (13,)), y)
    return restored, lambda dx: pull_back(dx)[0]

check(unpool, x, P("a", "b"), P("a", None))
"""


def test_an_explicitly_sharded_axis_is_gathered_if_its_output_does_not_divide():
    assert python(UNEVEN, JAX_NUM_CPU_DEVICES="4") == ["True"] * 8
