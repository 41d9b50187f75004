"""Times chains of layers that end in a pool, fused and apart, beside their fused floor.

That floor moves x and y once, and x once more for batch statistics. Training moves twice that.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import poolkit.torch
from poolkit._plan.plan import forget_shapes

from .devices import Call, Harness
from .report import Result

APART = "poolkit.apart"
_WARM_UP = 3


class _Pyramid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(5, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for _ in range(3):
            parts.append(self.pool(parts[-1]))
        return torch.cat(parts, 1)


class Chain(NamedTuple):
    """`norm` is "batch", "frozen" or None. `batches` has a CPU's and a GPU's."""

    norm: str | None
    pool: Callable[[], nn.Module]
    sample: tuple[int, int, int]
    batches: tuple[int, int]

    def build(self) -> nn.Module:
        pool, layers = self.pool(), list[nn.Module]()
        if self.norm:
            norm = nn.BatchNorm2d(self.sample[0]).train(self.norm == "batch")
            layers.append(norm.requires_grad_(norm.training))
        return pool if isinstance(pool, _Pyramid) else nn.Sequential(*layers, nn.ReLU(), pool)


_STEM = functools.partial(nn.MaxPool2d, 3, 2, 1), (64, 112, 112), (8, 128)

CHAINS = {
    "relu_max3s2": Chain(None, *_STEM),
    "frozen_relu_max3s2": Chain("frozen", *_STEM),
    "norm_relu_max3s2": Chain("batch", *_STEM),
    "norm_relu_max2s2": Chain(
        "batch", functools.partial(nn.MaxPool2d, 2), (128, 112, 112), (4, 128)
    ),
    "sppf": Chain(None, _Pyramid, (256, 20, 20), (16, 256)),
}

CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "poolkit": poolkit.torch.fuse,
    APART: poolkit.torch.convert,
    "torch": lambda model: model,
    "torch.compile": functools.partial(torch.compile, dynamic=False),
}


def _step(model: Any, x: Tensor, dy: Tensor | None) -> Call:
    """A call that gives y, or with a `dy` the gradient of x."""
    if dy is None:
        return torch.no_grad()(lambda: model(x))
    wanted = [x, *[each for each in model.parameters() if each.requires_grad]]
    return lambda: torch.autograd.grad(model(x), wanted, dy)[0]


def _differs(actual: Tensor, expected: Tensor) -> bool:
    """By the norm of the error, since rounding may move a few winners."""
    error, size = (each.float().norm() for each in (actual - expected, expected))
    return not error <= size * (0.1 if expected.element_size() == 2 else 0.01)


def run(
    harness: Harness,
    name: str,
    layout: str,
    dtype: str,
    batch: int | None,
    contenders: Sequence[str],
    passes: Sequence[str],
) -> Iterator[Result]:
    """A chain's result for each pass. `layout` is "first" or "last"."""
    chain, form = CHAINS[name], torch.channels_last if layout == "last" else torch.contiguous_format
    shape = batch or chain.batches[harness.device == "cuda"], *chain.sample
    x = torch.randn(shape, dtype=getattr(torch, dtype), device=harness.device)
    x = x.contiguous(memory_format=form).requires_grad_()
    model = chain.build().to(harness.device, torch.promote_types(x.dtype, torch.float32))
    y = _step(model, x, None)()
    size = x.nbytes * (2 if chain.norm == "batch" else 1) + y.nbytes
    torch.compiler.reset()
    forget_shapes()  # each row stands for a program of its own
    models = {each: CONTENDERS[each](copy.deepcopy(model)) for each in contenders}
    for name_of_pass in passes:
        dy = torch.randn_like(y) if name_of_pass == "training" else None
        calls = {each: _step(changed, x, dy) for each, changed in models.items()}
        for call in [*calls.values()] * _WARM_UP:
            call()
        wrong = _differs(calls["poolkit"](), _step(model, x, dy)())
        copies = 1 if dy is None else 2
        seconds, floor = harness.time_beside_copy(calls, size, copies)
        yield {
            "name": name,
            "pool": " ".join(repr(model).split()),
            "shape": list(shape),
            "layout": layout,
            "dtype": dtype,
            "overlap": 1,
            "pass": name_of_pass,
            "bytes": copies * size,
            "floor": floor,
            "seconds": seconds,
            "unsupported": {},
            "faults": {"poolkit": "differs from PyTorch's layers"} if wrong else {},
        }
