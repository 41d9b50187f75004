"""Other builds of PyTorch: too old, without a private name, or made for ROCm."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

import poolkit
from poolkit.torch import _internals
from poolkit.torch import functional as P
from poolkit.torch._adapter import ADAPTER

INTERNALS = Path(_internals.__file__)
NAMES = re.findall(r'_find\(\s*"([\w.]+)"', INTERNALS.read_text())
SYMBOLS = {name: symbol for name, (_, symbol, *_) in _internals._CPP_FUNCTIONS.items()}

# The calls in `without_names.py` that are refused without each name. All others must work.
LOST = {
    "torch._C._len_torch_dispatch_stack": {"unpool_vjp"},
    "torch._C._are_functorch_transforms_active": {"unpool_vjp"},
    "torch._C._AutoDispatchBelowAutograd": {
        "second_derivative",
        "forward_mode",
        "transforms",
        "make_fx",
        "odd_tensors",
    },
    "torch.autograd.forward_ad._set_fwd_grad_enabled": {"transforms"},
    "torch._functorch.utils.enable_single_level_autograd_function": {"transforms"},
    "torch.autograd.function._SingleLevelFunction": {"transforms"},
    SYMBOLS["raise_through"]: {"enable"},
}


def test_private_names_are_in_one_file():
    files = [file for file in INTERNALS.parent.glob("*.py") if file != INTERNALS]
    assert len(files) >= 14
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            names = []
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.Attribute):
                names = [ast.unparse(node)]
            for name in names:
                assert not re.match(r"(torch|forward_ad|Tensor|x|tensor)\b.*\._[^_]", name), file


def test_this_pytorch_has_every_name():
    assert (len(NAMES), len(SYMBOLS)) == (23, 5)
    assert not _internals._missing


def check_without(names, device):
    script = Path(__file__).with_name("without_names.py")
    command = [sys.executable, script, device, *names]
    output = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    reports = [json.loads(line) for line in output.splitlines()]
    assert [report["name"] for report in reports] == names
    for name, (warning,), refusals in (report.values() for report in reports):
        assert f"has no {name}, so " in warning
        assert set(refusals) == LOST.get(name, set()), (name, refusals)
        assert all(why == warning for call, why in refusals.items() if call != "unpool_vjp")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each name is removed in a forked child")
def test_a_missing_name_costs_speed_or_one_feature():
    check_without([name for name in NAMES if "cuda" not in name], "cpu")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each symbol is removed in a forked child")
def test_a_missing_symbol_costs_speed_or_enable():
    check_without([*SYMBOLS.values()], "cpu")


@pytest.mark.gpu
def test_a_missing_cuda_name_costs_speed():
    check_without([name for name in NAMES if "cuda" in name], "cuda")


def test_an_old_pytorch_is_told_the_version_needed():
    """This PyTorch has a tensor class and Dynamo's flag, but nothing else that poolkit imports."""
    program = """
import sys, types, pytest, poolkit
torch = sys.modules["torch"] = types.ModuleType("torch")
torch.__version__, torch.Tensor = "2.4.1+cpu", type("Tensor", (), {})
torch.compiler = types.SimpleNamespace(is_dynamo_compiling=lambda: False)
for call in lambda: poolkit.torch, lambda: poolkit.max_pool(torch.Tensor(), 2):
    with pytest.raises(ImportError, match="needs torch 2.11 or later, but 2.4.1"):
        call()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


ON_ROCM = [
    (lambda x: P.max_pool2d(x, 2), NotImplementedError),
    (lambda x: P.max_unpool2d(x, x, 2), NotImplementedError),
    (lambda x: poolkit.max_pool(x, (2, 2)), ValueError),
    (lambda x: poolkit.Pool("avg", (2, 2)).vjp(x), ValueError),
    (ADAPTER.gpu, ValueError),
]


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("call", "error"), ON_ROCM)
def test_a_rocm_tensor_is_refused_by_name(call, error, real, monkeypatch):
    if real:
        x = torch.empty(1, 7, 11, device="cuda", requires_grad=True)
    else:
        with FakeTensorMode():
            x = torch.empty(1, 7, 11, device="cuda")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(error, match="is on a ROCm GPU"):
        call(x)


def test_a_rocm_build_pools_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    x = torch.tensor([[1, 4, 3, 2]])
    assert P.max_pool1d(x, 2).tolist() == poolkit.max_pool(x, (2,)).tolist() == [[4, 3]]
