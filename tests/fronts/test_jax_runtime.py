"""The FFI handler's dealings with XLA: its ABI, errors, caches, several devices and exit."""

import ctypes
import functools
import itertools
import os
import re
import shutil
import subprocess
import sys

import jax
import numpy
import pytest

import poolkit
from poolkit._ir import compiler
from poolkit._jax import abi, description, handler, miss
from poolkit._native import function, lookup
from poolkit._native.host import NEON
from poolkit._plan import Plan, plan
from poolkit._problem.dtypes import DTYPES, FLOAT32


def python(code, *arguments, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_structures_and_constants_are_those_of_the_installed_header():
    cc = shutil.which("cc") or pytest.skip("no C compiler")
    structures = [each for each in vars(abi).values() if hasattr(each, "_fields_")]
    facts = {}
    for structure in structures:
        for name, _ in structure._fields_:
            field, type = getattr(structure, name), f"XLA_FFI_{structure.__name__}"
            if structure is abi.Extension and name != "metadata":
                name = f"extension_base.{name}"
            if not name.startswith("unused"):
                facts[f"offsetof({type}, {name})"] = field.offset
                facts[f"sizeof((({type}*)0)->{name})"] = field.size
    for structure in abi.Error, abi.Stream, abi.Ordinal, abi.Allocate, abi.Free:
        facts[f"sizeof(XLA_FFI_{structure.__name__})"] = ctypes.sizeof(structure)
    for number, dtype in abi.DTYPES.items():
        name = re.sub("loat|int", "", re.sub("^int", "s", dtype)).replace("bool", "pred")
        facts[f"XLA_FFI_DataType_{name.upper()}"] = number
    facts |= {
        "XLA_FFI_API_MAJOR": abi.VERSION[0],
        "XLA_FFI_Extension_Metadata": abi.METADATA,
        "XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE": abi.COMMAND_BUFFER_COMPATIBLE,
        "XLA_FFI_AttrType_STRING": abi.STRING,
        "XLA_FFI_Error_Code_INTERNAL": abi.INTERNAL,
    }
    assert (len(structures), set(abi.DTYPES.values())) == (15, set(DTYPES))
    lines = [f'_Static_assert({fact} == {value}, "");' for fact, value in facts.items()]
    source = "\n".join(['#include "xla/ffi/api/c_api.h"', *lines])
    command = [cc, "-fsyntax-only", "-xc", "-I", jax.ffi.include_dir(), "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_handler_compiles_for_arm():
    source = function.source(handler.emitter(False, False), "xla", NEON, [*handler.imports()])
    assert "fpcr" in compiler.to_assembly(source, NEON).lower()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return jax.devices(request.param)[0]


def chain(pool):
    """20 layers that keep the shape."""
    return lambda x: functools.reduce(lambda x, _: pool(x), range(20), x)


def test_a_warm_program_runs_none_of_our_python(device, monkeypatch):
    misses, parse = [], description.parse
    plan.forget_shapes()
    x = jax.device_put(numpy.ones((7, 13), "float32"), device)
    layers = chain(poolkit.Pool("max", (3, 3), 1, 1))
    step = jax.jit(jax.grad(lambda x: layers(x).sum())).lower(x).compile()
    monkeypatch.setattr(description, "parse", lambda text: misses.append(text) or parse(text))
    for _ in range(10):
        assert numpy.asarray(step(x)).sum() == x.size
    assert len(misses) == 2  # the first forward layer, and the first backward one


@pytest.mark.gpu
def test_a_command_buffer_replays_the_kernels_without_the_handler():
    pool, x = poolkit.Pool("max", (3, 3), 1, 1), numpy.zeros((50, 61), "float32")
    table = miss.dense_plan(pool._forward(x.shape, FLOAT32), 0, 16).table
    layers = jax.jit(chain(pool))
    for step in range(40):
        x[0, 0] = step
        y = layers(jax.device_put(x, jax.devices("gpu")[0]))
        assert numpy.asarray(y).sum() == step * 21 * 21
    # XLA records again whenever it meets new addresses.
    assert 20 <= table.calls < 20 * 20


_sizes = itertools.count(1000)


@pytest.fixture
def cold(device):
    """A compiled call that has never run, and must work after the test."""
    x = jax.device_put(numpy.ones(next(_sizes), "float32"), device)
    program = jax.jit(poolkit.Pool("sum", x.size)).lower(x).compile()
    yield lambda: program(x).tolist()
    assert program(x).tolist() == [x.size]


def raising(error):
    def function(*_):
        raise error

    return function


# JAX raises the error of a call that it has made before as a ValueError.
XLA_ERRORS = jax.errors.JaxRuntimeError, ValueError


@pytest.mark.parametrize("stage", ["prepare", "run"])
@pytest.mark.parametrize("error", [MemoryError("no room"), KeyboardInterrupt("stop")], ids=repr)
def test_an_exception_in_a_miss_is_an_xla_error(cold, monkeypatch, stage, error):
    monkeypatch.setattr(Plan, stage, raising(error))
    with pytest.raises(XLA_ERRORS, match=f"poolkit: {type(error).__name__}: {error}"):
        cold()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_so_is_one_that_escapes_it(cold, monkeypatch):
    monkeypatch.setattr(Plan, "run", raising(MemoryError()))
    monkeypatch.setattr(abi, "error", raising(KeyboardInterrupt()))
    with pytest.raises(XLA_ERRORS, match="poolkit did not run"):
        cold()


def test_a_call_that_the_table_leaves_out_still_runs(cold, monkeypatch):
    offers = []
    monkeypatch.setattr(lookup, "publish", lambda *entry: offers.append(entry))
    assert cold() == cold() > [0]
    assert len(offers) >= 2


def test_a_long_plan_runs_from_python_which_hears_ctrl_c(monkeypatch):
    monkeypatch.setattr("poolkit._cpu.device._BURST_COST", 1)
    x = jax.device_put(numpy.ones((3, 211), "float32"), jax.devices("cpu")[0])
    assert poolkit.sum_pool(x, 211, axes=1).tolist() == [[211]] * 3
    monkeypatch.setattr(Plan, "_bursts", raising(KeyboardInterrupt()))
    with pytest.raises(XLA_ERRORS, match="KeyboardInterrupt"):
        poolkit.sum_pool(x, 211, axes=1).tolist()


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
        "TF_CPP_MIN_LOG_LEVEL": "3",  # JAX 0.10.0 logs a line for each program that it loads
    }
    assert python(CACHED, "max", "min", **settings) == ["0"]
    assert python(CACHED, "min", "max", **settings) == ["2"]


LOADING = """
import importlib.util, sys, {first}
assert importlib.util.find_spec("jax").origin
print("jax" in sys.modules and "poolkit" in sys.modules)
import {second}
print(type(jax.__loader__).__name__, jax._src.xla_bridge.backends_are_initialized())
with open(sys.argv[1], "rb") as file:
    print(jax.export.deserialize(bytearray(file.read())).call(jax.numpy.arange(4.0))[1])
"""


@pytest.mark.parametrize("order", [("jax", "poolkit"), ("poolkit", "jax")], ids="-".join)
def test_an_export_runs_in_a_process_that_only_imports_poolkit(order, tmp_path):
    pytest.importorskip("flatbuffers")
    exported = jax.export.export(jax.jit(poolkit.Pool("avg", 2)), platforms=["cpu"])
    path = tmp_path / "program"
    path.write_bytes(exported(numpy.zeros(4, "float32")).serialize())
    code = LOADING.format(first=order[0], second=order[1])
    assert python(code, path) == ["False", "SourceFileLoader", "False", "2.5"]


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
import warnings, jax

def refuse(*_, **__):
    raise RuntimeError("refused")

register, jax.ffi.register_ffi_target = jax.ffi.register_ffi_target, refuse
with warnings.catch_warnings(record=True) as caught:
    import poolkit
print(str(caught[0].message).removeprefix("poolkit could not register with JAX: "))
for _ in range(3):
    try:
        poolkit.max_pool(jax.numpy.ones(2), 2)
    except RuntimeError as error:
        print(error)
jax.ffi.register_ffi_target = register
print(poolkit.max_pool(jax.numpy.ones(2), 2)[0])
"""


def test_a_handler_that_failed_to_register_is_tried_again_and_the_process_exits():
    assert python(REFUSED_BY_XLA) == ["refused"] * 4 + ["1.0"]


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
