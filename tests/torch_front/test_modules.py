"""The modules, `convert` and `override`."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import poolkit.torch
from poolkit.torch import convert, override

ARGUMENTS = {
    "MaxPool": (2, 2, 1, 2, True, True),
    "AvgPool": (3, 2, 1, True, False),
    "AdaptiveMaxPool": (2, True),
    "AdaptiveAvgPool": (2,),
    "LPPool": (1, 3, 2, True),
    "MaxUnpool": (3, 2, 1),
}


def is_ours(y):
    return type(y.grad_fn).__name__ in ("PoolBackward", "PoolingBackward", "UnpoolingBackward")


def test_all_are_covered():
    assert len(poolkit.torch.nn.__all__) == len(poolkit.torch.functional.__all__) == 18


@pytest.mark.parametrize("name", poolkit.torch.nn.__all__)
def test_a_module_is_its_namesake(name):
    rank, arguments = (
        int(name[-2]),
        ARGUMENTS[name[:-2]] + (5,) * (name in ("AvgPool2d", "AvgPool3d")),
    )
    ours, theirs = getattr(poolkit.torch.nn, name)(*arguments), getattr(nn, name)(*arguments)
    inputs = [torch.randn(1, 2, *[4] * rank)]
    if "Unpool" in name:
        inputs += [torch.arange(4**rank).view([4] * rank).expand_as(inputs[0]), [8] * rank]
    assert_close(ours(*inputs), theirs(*inputs))
    assert repr(ours) == f"poolkit.{theirs!r}"
    assert type(convert(theirs)) is type(ours)
    assert type(poolkit.torch.revert(theirs)) is getattr(nn, name)


class Special(nn.MaxPool2d):
    pass


def model():
    shared = nn.MaxPool2d(3, 1, 1)
    return nn.Sequential(nn.Conv2d(1, 2, 1), shared, nn.Sequential(shared, nn.AdaptiveAvgPool2d(1)))


def test_convert_keeps_objects_hooks_and_state():
    net, seen, x = model().eval(), [], torch.randn(2, 1, 5, 5)
    expected, state, modules = net(x), copy.deepcopy(net.state_dict()), list(net.modules())
    handle = net[1].register_forward_hook(lambda _, __, y: seen.append(is_ours(y)))
    assert convert(convert(net)) is net
    assert_close(net(x), expected)
    assert_close(net.state_dict(), state)
    assert list(net.modules()) == modules
    assert not net[1].training
    handle.remove()
    assert is_ours(net(x))
    assert seen == [True, True]


def test_convert_leaves_alone_what_it_does_not_cover():
    net = convert(nn.Sequential(Special(2), nn.FractionalMaxPool2d(2, 1)))
    assert [type(module) for module in net] == [Special, nn.FractionalMaxPool2d]
    with pytest.raises(TypeError, match="model is a dict"):
        convert({})


def test_a_converted_model_pickles_and_copies_after_use():
    net, x = convert(model()), torch.randn(2, 1, 5, 5)
    expected = net(x)
    for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert is_ours(twin(x))
        assert_close(twin(x), expected)


def test_models_stored_by_the_first_release_still_open():
    """Both files hold this model, converted, and were written under PyTorch 2.11."""
    net = nn.Sequential(
        nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d((2, None))
    )
    folder, x = Path(__file__).with_name("stored"), torch.randn(1, 1, 9, 8, requires_grad=True)
    pickled = pickle.loads((folder / "model.pickle").read_bytes())
    for stored in pickled, torch.export.load(folder / "model.pt2").module():
        assert is_ours(stored(x))
        assert_close(stored(x), net(x))


CALLS = [
    lambda x: F.max_pool2d(x, 2),
    lambda x: F.max_pool2d(x, 2, None, 0, 1, False, True),
    lambda x: F.max_pool1d_with_indices(x, 2),
    lambda x: torch.max_pool2d(input=x, kernel_size=2),
    lambda x: torch.max_pool1d_with_indices(x, 2),
    lambda x: F.avg_pool1d(x, 2, count_include_pad=False),
    lambda x: F.avg_pool3d(x[None], 2, divisor_override=3),
    lambda x: F.adaptive_max_pool2d(x, 1, return_indices=True),
    lambda x: torch.adaptive_max_pool1d(x, 1),
    lambda x: F.adaptive_avg_pool2d(x, (None, 1)),
    lambda x: F.lp_pool2d(x, 2, 2),
    lambda x: F.max_unpool1d(x, torch.arange(4).expand(x.shape), 2),
    Special(2),
]


@pytest.mark.parametrize("call", CALLS)
def test_override_routes_calls_within_its_block_only(call):
    x = torch.randn(2, 4, 4, requires_grad=True)
    with override():
        ours = call(x)
    theirs = call(x)
    assert_close(ours, theirs)
    assert [is_ours(y if torch.is_tensor(y) else y[0]) for y in (ours, theirs)] == [True, False]


def test_override_nests_and_ends_on_an_error():
    x = torch.randn(2, 4, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="kernel_size is 0"), override():
        with override():
            assert is_ours(F.max_pool2d(x, 2))
        F.max_pool2d(x, 0)
    assert not is_ours(F.max_pool2d(x, 2))


@pytest.mark.usefixtures("compiler")
def test_override_holds_under_compilation():
    graphs, x = [], torch.randn(2, 4, 4)

    def function(x):
        return F.max_pool2d(x, 2) + F.avg_pool2d(x, 2)

    compiled = torch.compile(function, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with override():
        y = compiled(x)
    assert_close(y, function(x))
    assert graphs[0].code.count("poolkit.pool") == 2
