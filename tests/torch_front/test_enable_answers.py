"""Each of PyTorch's pooling operators under `enable`, against PyTorch's own kernel.

A test reports all its mismatches at once. Each call is made twice: the second one is native.
"""

import contextlib
import functools
import itertools
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from torch_front.watch import DEVICES, kernels_run_by

import poolkit

aten = torch.ops.aten

SIZES = 5, 6, 7
FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
LAYERS = {
    "max_pool": {"kernel_size": 3, "stride": 2, "padding": 1},
    "avg_pool": {"kernel_size": 3, "stride": 2, "padding": 1},
    "adaptive_max_pool": {"output_size": 3},
    "adaptive_avg_pool": {"output_size": 3},
}
NAMES = [f"{kind}{rank}d" for kind in LAYERS for rank in (1, 2, 3)]

pytestmark = pytest.mark.parametrize("device", DEVICES)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def sliced(x):
    return x.repeat_interleave(2, -1)[..., 1::2]


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": channels_last,
    "sliced": sliced,
    "sliced channels last": lambda x: channels_last(x.repeat_interleave(2, 1))[:, 1::2],
    "expanded": lambda x: x[:1].expand(x.shape),
    "transposed": lambda x: x.mT.contiguous().mT,
}


def whole_numbers(shape, device, dtype=torch.float32):
    """They tie often, and their sums are exact in any order of addition."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(0, 9, tuple(shape), generator=generator).to(device, dtype)


def layer_of(name, **options):
    return functools.partial(getattr(F, name), **LAYERS[name[:-2]] | options)


def batch_for(name, device, dtype=torch.float32):
    return whole_numbers((2, 3, *SIZES[-int(name[-2]) :]), device, dtype)


def step(layer, x, lay_out=LAYOUTS["contiguous"]):
    """The results, and the gradient for a dy in some layout."""
    x = x.detach().requires_grad_()
    results = layer(x)
    results = results if isinstance(results, tuple) else (results,)
    dy = lay_out(whole_numbers(results[0].shape, x.device, x.dtype))
    return *results, *torch.autograd.grad(results[0], x, dy)


def outcome(function):
    try:
        results = function()
    except Exception as error:
        return error
    return results if isinstance(results, tuple) else (results,)


def differences(ours, theirs):
    if isinstance(ours, Exception) or isinstance(theirs, Exception):
        texts = [repr(each) if isinstance(each, Exception) else "ran" for each in (ours, theirs)]
        if texts[0] != texts[1]:
            yield f"ours: {texts[0]:.200}; PyTorch's: {texts[1]:.200}"
        return
    for number, pair in enumerate(zip(ours, theirs, strict=True)):
        forms = [(each.dtype, each.device, tuple(each.shape), each.stride()) for each in pair]
        if forms[0] != forms[1]:
            yield f"result {number} is {forms[0]}, but PyTorch's is {forms[1]}"
            continue
        # PyTorch rounds a mean's gradient after each addition.
        near = 4 * torch.finfo(pair[0].dtype).eps if pair[0].is_floating_point() else 0
        wrong = ~torch.isclose(*pair, rtol=near, atol=0, equal_nan=True)
        if wrong.any():
            first = [each[wrong][0].item() for each in pair]
            yield f"result {number} differs in {wrong.sum()} places, first {first}"


class Trial:
    def __init__(self, log):
        self.log, self.mismatches, self.count = log, [], 0

    def compare(self, label, function, runs):
        """`runs` is the number of our plans that a call must run, unless it raises."""
        theirs, found = outcome(function), []
        with poolkit.torch.enabled():
            for _ in "cold", "warm":
                ours, ran = kernels_run_by(lambda: outcome(function))
                found += differences(ours, theirs)
                if ran != runs and not isinstance(ours, Exception):
                    found.append(f"{ran} plans ran, not {runs}: {self.log.messages[-1:]}")
        self.mismatches += [f"{label}: {text}" for text in dict.fromkeys(found)]
        self.count += 1
        return theirs

    def assert_no_mismatch_in(self, count):
        if self.mismatches:
            pytest.fail("\n".join(self.mismatches), pytrace=False)
        assert self.count == count


@pytest.fixture
def trial(caplog):
    caplog.set_level(logging.INFO, "poolkit")
    return Trial(caplog)


def with_indices(name):
    if name in ("avg_pool1d", "avg_pool2d"):  # see the test of a padded mean's gradient
        return lambda x, **options: layer_of(name, padding=int(x.is_cpu))(x, **options)
    return layer_of(name, return_indices=True) if "max" in name else layer_of(name)


@pytest.mark.parametrize("name", NAMES)
def test_layouts_of_inputs_and_gradients(trial, device, name):
    layer, batch = with_indices(name), batch_for(name, device)
    for label, lay_out in LAYOUTS.items():
        trial.compare(f"{label} x", functools.partial(step, layer, lay_out(batch)), 2)
    for label in "channels last", "sliced", "expanded":
        trial.compare(f"{label} dy", functools.partial(step, layer, batch, LAYOUTS[label]), 2)
    both = functools.partial(step, layer, channels_last(batch), channels_last)
    trial.compare("channels last x and dy", both, 2)
    trial.assert_no_mismatch_in(10)


@pytest.mark.parametrize("name", ["avg_pool1d", "avg_pool2d"])
def test_a_padded_means_gradient_is_that_of_pytorchs_cpu_kernel(device, name):
    """Its CUDA kernel for channels last forgets the padding in 2.11, and so is no oracle."""
    for lay_out in LAYOUTS.values():
        expected = step(layer_of(name), lay_out(batch_for(name, "cpu")))
        with poolkit.torch.enabled():
            actual = step(layer_of(name), lay_out(batch_for(name, device)))
        torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("name", NAMES)
def test_inputs_without_a_batch(trial, device, name):
    layer, batch = with_indices(name), batch_for(name, device)
    inputs = {
        "contiguous": batch[0],
        "channels last": channels_last(batch)[0],
        "second dimension last": channels_last(batch[0]),
    }
    for label, x in inputs.items():
        declined = name == "max_pool3d" and label != "contiguous"
        trial.compare(label, functools.partial(step, layer, x), 0 if declined else 2)
    trial.assert_no_mismatch_in(3)


@pytest.mark.parametrize("name", [name for name in NAMES if "1d" not in name])
def test_dimensions_of_size_one(trial, device, name):
    """Such a tensor can be in both memory formats, and its strides say which is meant."""
    batch, rank = batch_for(name, device), int(name[-2])
    formats = torch.contiguous_format, {2: torch.channels_last, 3: torch.channels_last_3d}[rank]
    point = (..., *[slice(1)] * rank)
    inputs = batch[:1], batch[:, :1], batch[point], batch[:, :1][point]
    for x, form in itertools.product(inputs, formats):
        x = x.clone(memory_format=form)
        label = f"{tuple(x.shape)} with strides {x.stride()}"
        trial.compare(label, functools.partial(step, with_indices(name), x), 2)
    trial.assert_no_mismatch_in(8)


@pytest.mark.parametrize("name", [name for name in NAMES if "1d" not in name])
def test_dtypes(trial, device, name):
    layer = with_indices(name)
    for dtype in FLOATS[1:]:
        trial.compare(dtype, functools.partial(step, layer, batch_for(name, device, dtype)), 2)
    for dtype in torch.int64, torch.uint8, torch.bool, torch.complex64:
        trial.compare(dtype, functools.partial(layer, batch_for(name, device, dtype)), 0)
        assert any(
            text.startswith("declined") and str(dtype) in text for text in trial.log.messages
        )
    trial.assert_no_mismatch_in(7)


@pytest.mark.parametrize("name", NAMES)
def test_without_gradients(trial, device, name):
    modes = contextlib.nullcontext, torch.no_grad, torch.inference_mode
    # On a CPU this has a kernel of its own, which is not an operator.
    runs = 0 if (name, device) == ("max_pool1d", "cpu") else 1
    for mode, layout in itertools.product(modes, ["contiguous", "channels last"]):
        with mode():
            x = LAYOUTS[layout](batch_for(name, device))
            trial.compare(f"{mode.__name__}, {layout}", functools.partial(layer_of(name), x), runs)
    trial.assert_no_mismatch_in(6)


OPTIONS = [
    ("max_pool2d", {"kernel_size": (2, 3), "stride": None, "padding": 0, "ceil_mode": True}),
    ("max_pool2d", {"kernel_size": [2], "stride": [1], "padding": [1], "dilation": (2, 3)}),
    ("max_pool3d", {"kernel_size": 2, "stride": (3, 2, 1), "dilation": 2, "ceil_mode": True}),
    ("avg_pool2d", {"kernel_size": (3, 4), "ceil_mode": True}),
    ("avg_pool2d", {"stride": 3, "ceil_mode": True, "count_include_pad": False}),
    ("avg_pool2d", {"ceil_mode": True, "divisor_override": -5}),
    ("avg_pool3d", {"kernel_size": (2, 3, 4), "ceil_mode": True, "count_include_pad": False}),
    ("avg_pool3d", {"ceil_mode": True, "divisor_override": 5}),
    ("adaptive_max_pool2d", {"output_size": (9, None)}),
    ("adaptive_max_pool3d", {"output_size": 1}),
    ("adaptive_avg_pool2d", {"output_size": (1, 9)}),
    ("adaptive_avg_pool3d", {"output_size": (None, 1, 9)}),
]


def test_options(trial, device):
    for name, options in OPTIONS:
        layer = functools.partial(with_indices(name), **options)
        call = functools.partial(step, layer, batch_for(name, device))
        assert isinstance(trial.compare(f"{name} {options}", call, 2), tuple)
    trial.assert_no_mismatch_in(12)


@pytest.mark.parametrize("name", [name for name in NAMES if "1d" not in name])
def test_nan_and_infinities(trial, device, name):
    for layout in "contiguous", "channels last":
        x = LAYOUTS[layout](batch_for(name, device))
        x[0, 0].view(-1)[8] = math.nan
        x[0, 1].view(-1)[8] = math.inf
        trial.compare(layout, functools.partial(step, with_indices(name), x), 2)
    trial.assert_no_mismatch_in(2)


def test_a_window_of_only_padding_is_left_to_pytorch(trial, device):
    layer = layer_of("max_pool2d", kernel_size=2, stride=1, dilation=3, return_indices=True)
    trial.compare("dilated", functools.partial(layer, whole_numbers((1, 4, 2), device)), 0)
    trial.assert_no_mismatch_in(1)


def test_the_first_of_several_nans_wins(device):
    """PyTorch's kernels choose the last."""
    x = torch.tensor([[[1.0, math.nan], [2.0, math.nan]]], device=device)
    with poolkit.torch.enabled():
        y, index = F.max_pool2d(x, 2, return_indices=True)
    assert y.isnan().item() and index.item() == 1


def test_each_tensor_may_be_the_misaligned_one(trial, device):
    def shifted(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)

    x, dy = whole_numbers((4, 8, 32, 64), device), whole_numbers((4, 8, 16, 32), device)
    for label, pair in ("x", (dy, shifted(x))), ("dy", (shifted(dy), x)):
        options = [2, 2], [2, 2], [0, 0], False, True, None
        trial.compare(label, functools.partial(aten.avg_pool2d_backward, *pair, *options), 1)
    trial.assert_no_mismatch_in(2)


def bad_calls(rank, device):
    """Calls that PyTorch refuses, or that have nothing to compute."""
    x = batch_for(f"{rank}d", device)
    inputs = x[:0], x[:, :0], x[..., :0], x[0, 0], x[None]
    for kind, each in itertools.product(LAYERS, inputs):
        yield f"{kind} of {each.shape}", functools.partial(step, layer_of(f"{kind}{rank}d"), each)
    windows = [
        {"kernel_size": 0},
        {"kernel_size": 11},
        {"kernel_size": [3] * 4},
        {"kernel_size": []},
        {"stride": 0},
        {"stride": 1 << 31},
        {"padding": -1},
        {"padding": 2},
        {"padding": []},
    ]
    options = {
        "max_pool": [*windows, {"dilation": 0}, {"dilation": 9}, {"dilation": 2, "padding": 2}],
        "avg_pool": [*windows, {"divisor_override": 0}],
        "adaptive_avg_pool": [{"output_size": -1}, {"output_size": [2] * 4}],
        "adaptive_max_pool": [{"output_size": -1}, {"output_size": [2] * 4}],
    }
    for kind, listed in options.items():
        for each in listed:
            yield f"{kind} with {each}", functools.partial(layer_of(f"{kind}{rank}d", **each), x)
    for name in f"_adaptive_avg_pool{rank}d", f"adaptive_max_pool{rank}d":
        # Given too few sizes, the CUDA kernel of PyTorch 2.11 reads past their end.
        sizes = [2, -1, 2] if (name, device) == ("_adaptive_avg_pool3d", "cuda") else [2]
        yield f"{name} with sizes {sizes}", functools.partial(getattr(aten, name), x, sizes)

    window = [3] * rank, [2] * rank, [1] * rank
    y, indices = with_indices(f"max_pool{rank}d")(x)
    largest = getattr(aten, f"max_pool{rank}d_with_indices_backward")
    mean = getattr(aten, f"avg_pool{rank}d_backward")
    for label, dy in ("short", y[..., 1:]), ("float64", y.double()):
        arguments = dy, x, *window, [1] * rank, False, indices
        yield f"the max's {label} dy", functools.partial(largest, *arguments)
        yield f"the mean's {label} dy", functools.partial(mean, dy, x, *window, False, True, None)
    for label, wrong in ("short", indices[..., 1:]), ("int32", indices.int()):
        yield (
            f"{label} indices",
            functools.partial(largest, y, x, *window, [1] * rank, False, wrong),
        )


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("rank", [2, 3])
def test_bad_and_empty_calls(trial, device, rank, mode):
    with mode():
        for label, call in bad_calls(rank, device):
            trial.compare(label, call, 0)
    trial.assert_no_mismatch_in(54)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_unpooling_is_taken_only_for_deterministic_algorithms(trial, device, rank, request):
    calls = {}
    for layout in "contiguous", "channels last":
        y, indices = layer_of(f"max_pool{rank}d", kernel_size=2, padding=0, return_indices=True)(
            batch_for(f"{rank}d", device)
        )
        unpool = functools.partial(getattr(F, f"max_unpool{rank}d"), indices=indices, kernel_size=2)
        size = SIZES[-rank:]
        calls[layout] = functools.partial(unpool, LAYOUTS[layout](y), output_size=size)
    expected = {label: trial.compare(label, call, 0) for label, call in calls.items()}
    request.getfixturevalue("deterministic")
    with poolkit.torch.enabled():
        for label, call in calls.items():
            ours, ran = kernels_run_by(functools.partial(outcome, call))
            trial.mismatches += [f"{label}: {text}" for text in differences(ours, expected[label])]
            assert ran
    trial.assert_no_mismatch_in(2)
