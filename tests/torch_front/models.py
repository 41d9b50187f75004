"""A small model, and the tools of PyTorch's that must work on it under `enable` or `convert`."""

import contextlib
import io
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

POOLS = 4


class Net(nn.Module):
    """It pools in modules and in a functional call."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)
        self.largest, self.mean = nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(2)
        self.bins = nn.AdaptiveAvgPool2d(2)

    def forward(self, x):
        return self.bins(F.max_pool2d(self.mean(self.largest(self.conv(x))), 2, 1))


def net(device="cpu"):
    torch.manual_seed(0)
    return Net().to(device)


def images(device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(2, 3, 10, 10, generator=generator).to(device, dtype)


def through_onnx(model, x, dynamo):
    """The types of the exported nodes, and ONNX Runtime's answer."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    if dynamo:
        pytest.importorskip("onnxscript")
        stored = torch.onnx.export(model, (x,), verbose=False).model_proto.SerializeToString()
    else:
        torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
        stored = file.getvalue()
    session = runtime.InferenceSession(stored, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    return [node.op_type for node in onnx.load_from_string(stored).graph.node], torch.tensor(y)


def quantised_eagerly(model, x):
    wrapped = quantization.QuantWrapper(model).eval()
    wrapped.qconfig = quantization.default_qconfig
    prepared = quantization.prepare(wrapped)
    prepared(x)
    return quantization.convert(prepared)(x)


def quantised_by_fx(model, x):
    from torch.ao.quantization import quantize_fx

    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = quantize_fx.prepare_fx(model.eval(), mapping, (x,))
    prepared(x)
    return quantize_fx.convert_fx(prepared)(x)


@contextlib.contextmanager
def process_group():
    """This process alone, on the loopback interface."""
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def replicated_step(model, x):
    """The parameters' gradients under DistributedDataParallel."""
    with process_group():
        replica = torch.nn.parallel.DistributedDataParallel(model)
        replica(x).square().sum().backward()
        # As the group's last owner it would hold the GIL while it joins threads that need it.
        del replica
    return [parameter.grad for parameter in model.parameters()]


def sharded_step(layer, x):
    """The result and the gradient for a DTensor that is split along the batch."""
    if torch.__version__ < "2.12":
        pytest.skip("this PyTorch cannot pool a DTensor itself")
    with process_group():
        x = distribute_tensor(x, init_device_mesh("cpu", (1,)), [Shard(0)]).requires_grad_()
        y = layer(x)
        (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
        return y.full_tensor(), dx.full_tensor()


def profiled_names(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name for event in profile.events()]
