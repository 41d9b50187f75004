"""A converted module shows itself, steps aside where only PyTorch's will do, and can be undone."""

import io
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_front import models
from torch_front.models import images, net
from torch_front.watch import kernels_run_by

import poolkit.torch
from poolkit.torch import convert, revert

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo):
    model, x = net().eval(), images()
    model.bins = nn.AdaptiveAvgPool2d(1)
    expected = model(x)
    nodes, y = models.through_onnx(convert(model), x, dynamo)
    assert_close(y, expected)
    assert nodes.count("MaxPool") == 2 and "AveragePool" in nodes
    assert kernels_run_by(lambda: model(x))[1] == 3


def module_and_inputs(home, name):
    rank = int(name[-2])
    inputs = [torch.randn(1, 2, *[4] * rank)]
    if "Unpool" in name:
        inputs.append(torch.arange(4**rank).view([4] * rank).expand_as(inputs[0]))
    return getattr(home, name)(*[2] * (2 if "LP" in name else 1)), inputs


@pytest.mark.parametrize("name", poolkit.torch.nn.__all__)
def test_a_scripted_module_is_pytorchs(name):
    module, inputs = module_and_inputs(poolkit.torch.nn, name)
    try:
        torch.jit.script(module_and_inputs(nn, name)[0])
    except RuntimeError as error:
        assert "Unpool" in name  # which some releases of PyTorch cannot script
        with pytest.raises(RuntimeError, match=re.escape(str(error))):
            torch.jit.script(module)
        return
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    script = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "poolkit::" not in str(script.inlined_graph)
    assert_close(script(*inputs), revert(module)(*inputs))


def test_a_scripted_model():
    assert_close(torch.jit.script(convert(net()))(images()), net()(images()))


class Holder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, indices):
        return self.layer(x, indices) if "Unpool" in type(self.layer).__name__ else self.layer(x)


@pytest.mark.parametrize("name", poolkit.torch.nn.__all__)
def test_an_fx_graph_is_pytorchs(name):
    module, inputs = module_and_inputs(poolkit.torch.nn, name)
    graph = torch.fx.symbolic_trace(Holder(module))
    assert "poolkit" not in graph.code
    assert_close(graph(inputs[0], inputs[-1]), revert(module)(*inputs))


@pytest.mark.parametrize("quantised", [models.quantised_eagerly, models.quantised_by_fx])
def test_quantisation(quantised):
    assert_close(quantised(convert(net()), images()), quantised(net(), images()))


def test_dtensor():
    ours, theirs = poolkit.torch.nn.MaxPool2d(2), nn.MaxPool2d(2)
    assert_close(models.sharded_step(ours, images()), models.sharded_step(theirs, images()))


def test_the_profiler_shows_both_passes():
    model = convert(nn.Sequential(nn.MaxPool2d(2)))
    names = models.profiled_names(lambda: model(images().requires_grad_()).sum().backward())
    assert len({name for name in names if name.startswith("poolkit::")}) >= 2, names
    assert "aten::max_pool2d" not in names


def test_repr_shows_it_and_revert_undoes_it():
    model = net()
    before, modules = repr(model), list(model.modules())
    assert repr(convert(model)).count("poolkit.") == 3
    assert revert(model) is model
    assert (repr(model), list(model.modules())) == (before, modules)
    assert kernels_run_by(lambda: model(images()))[1] == 0
    torch.save(model, file := io.BytesIO())
    assert b"poolkit" not in file.getvalue()
    with pytest.raises(TypeError, match="model is a list"):
        revert([model])
