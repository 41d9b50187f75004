"""What each front adds to a layer, in a chain of layers too small for their kernels to count."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy

import poolkit
from poolkit._arrays.base import Array

from .devices import Call, Harness
from .report import Overhead
from .rows import Row

_LAYERS = 20
_SHAPE = 1, 2, 8, 8
_POOL = poolkit.Pool("max", (3, 3), 1, 1)

# Few enough chains in a row that a GPU's queue never fills.
_CHAINS = 10
_SAMPLES_A_ROUND = 4

Layer = Callable[[Array], Array]


def _chain(layer: Layer) -> Layer:
    def chain(x: Array) -> Array:
        for _ in range(_LAYERS):
            x = layer(x)
        return x

    return chain


def _input() -> Array:
    return numpy.random.default_rng(0).standard_normal(_SHAPE, numpy.float32)


def _a_layer(
    harness: Harness, name: str, calls: Mapping[str, Call], chains_a_call: int = 1
) -> Overhead:
    samples = [
        harness.by_wall_clock(calls, _CHAINS // chains_a_call) for _ in range(_SAMPLES_A_ROUND)
    ]
    values = {
        key: min(sample[key] for sample in samples) / chains_a_call / _LAYERS for key in calls
    }
    return Overhead(name=f"a layer in a chain, {name}", unit="seconds", values=values)


def _numpy(harness: Harness) -> Iterator[Overhead]:
    x, other = _input(), _input()

    def with_out() -> None:
        for _ in range(_LAYERS // 2):
            _POOL(_POOL(x, out=other), out=x)

    calls: dict[str, Call] = {
        "plain": functools.partial(_chain(lambda x: _POOL(x)), x),
        "out=": with_out,
        "vjp": functools.partial(_chain(lambda x: _POOL.vjp(x)[0]), x),
    }
    yield _a_layer(harness, "NumPy", calls)


def _pytorch(harness: Harness, names: Sequence[str]) -> Iterator[Overhead]:
    torch = harness.torch
    x = torch.as_tensor(_input(), device=harness.device)
    leaf, dy = x.clone().requires_grad_(), torch.ones_like(x)

    def layers(functional: Any) -> Layer:
        return _chain(lambda x: functional.max_pool2d(x, 3, 1, 1))

    def train(chain: Layer) -> Array:
        return torch.autograd.grad(chain(leaf), leaf, dy)

    def passes(mode: str, chains: Mapping[str, Layer]) -> Iterator[Overhead]:
        forwards = {name: functools.partial(chain, x) for name, chain in chains.items()}
        yield _a_layer(harness, f"PyTorch {mode} forward", forwards)
        steps = {name: functools.partial(train, chain) for name, chain in chains.items()}
        yield _a_layer(harness, f"PyTorch {mode} training", steps)

    front = importlib.import_module("poolkit.torch")
    chains = {"poolkit": layers(front.functional)}
    if "torch" in names:
        chains["torch"] = layers(torch.nn.functional)
    eager = list(passes("eager", chains))
    with front.enabled():
        enabled = list(passes("eager", {"poolkit enabled": layers(torch.nn.functional)}))
    for overhead, more in zip(eager, enabled, strict=True):
        overhead["values"] |= more["values"]
    yield from eager
    if "torch.compile" in names:
        compile = functools.partial(torch.compile, fullgraph=True, dynamic=False)
        yield from passes("compiled", {name: compile(chain) for name, chain in chains.items()})


def _jax(harness: Harness) -> Iterator[Overhead]:
    # Or JAX takes most of the GPU's memory from the parts that follow.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = importlib.import_module("jax")
    try:
        importlib.import_module("poolkit._jax")
        x = jax.device_put(_input(), jax.devices(harness.device)[0])
    except (ImportError, RuntimeError) as error:
        print(f"JAX is left out: {error}", file=sys.stderr)
        return

    def reduce_window(x: Array) -> Array:
        return jax.lax.reduce_window(x, -numpy.inf, jax.lax.max, (1, 1, 3, 3), (1,) * 4, "SAME")

    def training(chain: Layer) -> Any:
        return jax.grad(lambda x: chain(x).sum())

    def to_the_end(program: Layer) -> None:
        """XLA's own threads do the host's work, so the clock must wait for them."""
        jax.block_until_ready([program(x) for _ in range(_CHAINS)])

    chains = {"poolkit": _chain(_POOL), "lax": _chain(reduce_window)}
    trained = {name: training(chain) for name, chain in chains.items()}
    for title, programs in ("forward", chains), ("training", trained):
        calls = {name: functools.partial(to_the_end, jax.jit(p)) for name, p in programs.items()}
        yield _a_layer(harness, f"JAX under jit {title}", calls, _CHAINS)


def measure(harness: Harness, rows: Sequence[Row], names: Sequence[str]) -> Iterator[Overhead]:
    yield from _numpy(harness)
    if harness.torch:
        yield from _pytorch(harness, names)
    if find_spec("jax"):
        yield from _jax(harness)
