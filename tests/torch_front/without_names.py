"""`python without_names.py DEVICE NAME...` tries poolkit without each of PyTorch's names in turn.

A child process imports poolkit while the name is gone, and then puts it back for PyTorch's own use.
It prints a line of JSON: the name, the import's warnings, and the calls that were refused.
"""

import contextlib
import ctypes
import importlib
import json
import multiprocessing
import pkgutil
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import poolkit


def pool(module, x):
    return module.max_pool2d(x, 2)


def training(module, x):
    return torch.autograd.grad(pool(module, x.requires_grad_()).sum(), x)


def unpool(module, x):
    return module.max_unpool2d(*module.max_pool2d(x, 2, return_indices=True), 2)


def unpool_vjp(module, x):
    y, indices = F.max_pool2d(x, 2, return_indices=True)
    return unpool(F, x) if module is F else poolkit.max_unpool_vjp(y, indices, (4, 4))[0]


def second_derivative(module, x):
    loss = pool(module, x.requires_grad_()).pow(3).sum()
    (dx,) = torch.autograd.grad(loss, x, create_graph=True)
    return torch.autograd.grad(dx.sum(), x)


def forward_mode(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(pool(module, forward_ad.make_dual(x, x.sin()))).tangent


def odd_tensors(module, x):
    escaped = []
    torch.func.grad(lambda x: escaped.append(x) or x.sum())(x)
    zeros = torch._efficientzerotensor(x.shape, device=x.device)
    return pool(module, escaped[0]), pool(module, torch.zeros_like(x) if module is F else zeros)


def declined(x):
    return pool(F, x.long().cpu())  # PyTorch pools no integers on a GPU


def enable(module, x):
    if module is F:
        return training(F, x), pool(F, x), declined(x)
    with poolkit.torch.enabled():
        gradient = training(F, x)
        with torch.inference_mode():
            return gradient, pool(F, x), declined(x)


CALLS = {
    "inference": pool,
    "training": training,
    "unpool": unpool,
    "unpool_vjp": unpool_vjp,
    "second_derivative": second_derivative,
    "forward_mode": forward_mode,
    "transforms": lambda m, x: torch.func.hessian(lambda x: pool(m, x).pow(3).sum())(x),
    "make_fx": lambda m, x: make_fx(lambda x: pool(m, x))(x)(-x),
    "jit_trace": lambda m, x: torch.jit.trace(lambda x: pool(m, x), x, check_trace=False)(-x),
    "odd_tensors": odd_tensors,
    "enable": enable,
}


@contextlib.contextmanager
def without_attribute(name):
    path, attribute = name.rsplit(".", 1)
    home = pkgutil.resolve_name(path)
    kept = getattr(home, attribute)
    if home is torch.Tensor:
        # A method of the built-in base class can only be hidden.
        setattr(home, attribute, Hidden())
    else:
        kept = vars(home)[attribute]
        delattr(home, attribute)
    yield
    setattr(home, attribute, kept)


def without_symbol(symbol):
    find = ctypes.CDLL.__getitem__
    return mock.patch.object(
        ctypes.CDLL,
        "__getitem__",
        lambda library, name: find(library, "no_such_symbol" if name == symbol else name),
    )


def import_without(name):
    """Import `poolkit.torch` while the name or the C++ symbol is gone, and give the warnings."""
    with (
        without_attribute(name) if "." in name else without_symbol(name),
        warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught,
    ):
        importlib.import_module("poolkit.torch")
    return [str(each.message) for each in caught if each.category is RuntimeWarning]


class Hidden:
    def __get__(self, *_):
        raise AttributeError


def sample(device):
    return torch.arange(16.0, device=device).cos().view(1, 4, 4)


def report(name, device):
    warned, refusals = import_without(name), {}
    for label, call in CALLS.items():
        try:
            ours = call(poolkit.torch.functional, sample(device))
        except (NotImplementedError, TypeError) as error:
            refusals[label] = str(error)
        else:
            assert_close(ours, call(F, sample(device)))
    print(json.dumps({"name": name, "warnings": warned, "refusals": refusals}), flush=True)


if __name__ == "__main__":
    device, *names = sys.argv[1:]
    # What is slow to load is loaded once, before the forks. Autograd may start no threads yet.
    for module in "torch._dynamo", "poolkit._plan":
        importlib.import_module(module)
    CALLS["make_fx"](F, sample("cpu"))
    forward_mode(F, sample("cpu"))
    poolkit.max_pool(sample("cpu").numpy(), (2, 2))
    context = multiprocessing.get_context("fork" if device == "cpu" else "spawn")
    for name in names:
        child = context.Process(target=report, args=(name, device))
        child.start()
        child.join()
