import numpy
import pytest
from compat.recorded import cases_of
from support.checks import assert_same

from poolkit.compat.caffe2 import _pooling, brew, core, model_helper, workspace

CASES = cases_of("caffe2")
X = numpy.arange(20.0, dtype="float32").reshape(1, 1, 4, 5)


def check(case, arrays, engine=None):
    net = core.Net("net")
    for type, source, target, args in case["operators"]:
        getattr(net, type)(source, target, engine=engine, **args)
    dx = net.AddGradientOperators(case["seeds"])["x"]
    for name, array in case["fed"].items():
        workspace.FeedBlob(name, arrays.put(array))
    workspace.RunNetOnce(net)
    exact = all(type.startswith("MaxPool") for type, *_ in case["operators"])
    for name, expected in case["outputs"].items():
        assert_same(arrays.get(workspace.FetchBlob(name)), expected, exact)
    assert_same(arrays.get(workspace.FetchBlob(dx)), case["dx"])


def run(type, x, outputs="y", **args):
    """y and dx, for a dy of ones."""
    net = core.Net("net")
    getattr(net, type)("x", outputs, **args)
    net.AddGradientOperators(["y"])
    workspace.FeedBlob("x", x)
    workspace.RunNetOnce(net)
    return workspace.FetchBlobs(["y", "x_grad"])


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_pooling, "prefers_cudnn", lambda engine, x: engine == "CUDNN")


def test_the_recordings_cover_every_spelling():
    assert len(CASES) == 128
    spellings = """kernel kernel_h kernels stride stride_w strides pad pad_t pads legacy_pad
        global_pooling count_include_pad order p"""
    recorded = {name for case in CASES for *_, args in case["operators"] for name in args}
    assert recorded >= set(spellings.split())


@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: "-".join(op[0] for op in case["operators"])
)
def test_caffe2s_answers(case, host):
    check(case, host)


def test_caffe2s_answers_on_other_arrays(foreign):
    for case in CASES[::9]:
        check(case, foreign)


def without_max():
    """The cases on which the engines agree: they differ only in where a max's gradient goes."""
    return [case for case in CASES if not any("Max" in op[0] for op in case["operators"])]


def test_caffe2s_answers_on_the_cudnn_engine(host, as_on_a_gpu, cudnn_calls):
    for case in without_max():
        check(case, host, "CUDNN")
    assert cudnn_calls.count("PoolingDescriptor.backward") >= 15
    assert cudnn_calls.count("ActivationDescriptor.backward") >= 10


def test_cudnn_is_preferred_only_on_a_gpu(foreign, cudnn_calls):
    for case in without_max()[::7]:
        check(case, foreign, "CUDNN")
    assert bool(cudnn_calls) == foreign.on_gpu


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_only_the_default_engine_gives_the_gradient_to_every_tie(order, foreign):
    x = foreign.put(numpy.ones((1, 2, 2, 2), "float32"))
    assert foreign.get(run("MaxPool", x, kernel=2, order=order)[1]).sum() == 8
    _, dx = run("MaxPool", x, kernel=2, order=order, engine="CUDNN")
    assert foreign.get(dx).sum() == (2 if foreign.on_gpu else 8)


@pytest.mark.parametrize(
    ("shape", "args", "able"),
    [
        ((1, 2, 4, 4), {"kernel": 3, "pad": 1}, True),
        ((1, 4, 5, 3, 2), {"kernels": [2, 3, 2], "order": "NHWC", "deterministic": 1}, True),
        ((1, 2, 4, 4), {"global_pooling": True}, True),
        ((1, 2, 4), {"kernels": [2]}, False),
        ((1, 2, 4, 4), {"kernel": 2, "pads": [0, 0, 1, 1]}, False),
        ((1, 2, 4, 4), {"kernel": 3, "stride": 2, "legacy_pad": 3}, False),
        ((1, 2, 3, 3), {"kernel": 1, "stride": 3, "legacy_pad": 2}, False),
        ((0, 2, 4, 4), {"kernel": 2}, False),
    ],
)
def test_the_default_engine_runs_what_cudnn_cannot(shape, args, able, as_on_a_gpu, cudnn_calls):
    x = numpy.random.default_rng(0).random(shape, "float32")
    pairs = zip(run("MaxPool", x, engine="CUDNN", **args), run("MaxPool", x, **args), strict=True)
    for preferred, default in pairs:
        assert_same(preferred, default)
    assert len(cudnn_calls) == 2 * able


def check_index(case, arrays, order):
    """MaxPoolWithIndex has Caffe's rule, and no CPU build of Caffe2 has it to record."""
    back = (0, 2, 3, 1) if order == "NHWC" else (0, 1, 2, 3)
    x, y, mask, dy, dx = (case[name].transpose(back) for name in ("x", "y", "mask", "dy", "dx"))
    args = {name.removesuffix("_size"): value for name, value in case["parameters"].items()}
    if "pad_h" in args:
        args["pads"] = [args["pad_h"], args["pad_w"]] * 2
    model = model_helper.ModelHelper()
    brew.max_pool_with_index(model, "x", "y", order=order, legacy_pad=3, **args)
    model.AddGradientOperators({"y": "dy"})
    workspace.FeedBlob("x", arrays.put(x))
    workspace.FeedBlob("dy", arrays.put(dy))
    workspace.RunNetOnce(model.net)
    for name, expected in {"y": y, "y_index": mask.astype("int32").ravel(), "x_grad": dx}.items():
        assert_same(arrays.get(workspace.FetchBlob(name)), expected, exact=True)


def masked_by_caffe():
    """Caffe's cases, less those with one axis padded, where the two drop windows differently."""
    cases = [case for case in cases_of("caffe") if "mask" in case]
    return [
        case
        for case in cases
        if bool(case["parameters"].get("pad_h")) == bool(case["parameters"].get("pad_w"))
    ]


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_max_pool_with_index_gives_caffes_mask(order, host):
    cases = masked_by_caffe()[:16]
    assert len(cases) == 16
    for case in cases:
        check_index(case, host, order)


def test_max_pool_with_index_on_other_arrays(foreign):
    check_index(masked_by_caffe()[0], foreign, "NCHW")
    check_index(masked_by_caffe()[1], foreign, "NHWC")


def test_a_leading_nan_is_skipped():
    y, dx = run("MaxPool", [[[numpy.nan, 1.0]]], kernels=[2])
    assert (y.tolist(), dx.tolist()) == ([[[1]]], [[[0, 1]]])


@pytest.mark.parametrize(("order", "shape"), [("NCHW", (1, 1, 1, 4)), ("NHWC", (1, 1, 4, 1))])
def test_the_max_of_windows_without_a_finite_value(order, shape):
    x = numpy.reshape([-numpy.inf, 1, numpy.nan, 1], shape)
    y, dx = run("MaxPool", x, kernel=1, stride=2, legacy_pad=3, order=order)
    assert_same(y.ravel(), numpy.array([-numpy.inf, numpy.nan, -numpy.inf]))
    assert dx.ravel().tolist() == [1, 0, 0, 0]


def test_lp_pool_has_gradient_0_at_0():
    _, dx = run("LpPool", [[[[0.0, 0.0, -2.0]]]], kernels=[1, 2], p=1)
    assert dx.ravel().tolist() == [0, 0, -1]


@pytest.mark.parametrize(
    "args",
    [
        {"kernel": numpy.int64(2), "order": "nchw"},
        {"kernels": numpy.array([2, 2]), "strides": (1, 1), "dilation": 1},
        {"kernel": 2, "kernel_h": 3, "kernel_w": 3},
        {"kernel": 2, "stride_h": 2, "pad_t": 1},
        {"kernel": 2, "stride": None, "legacy_pad": "valid"},
        {"kernel": 2, "engine": "NNPACK", "cudnn_exhaustive_search": False},
    ],
)
def test_arguments_that_change_nothing(args):
    assert_same(run("MaxPool", X, **args)[0], X[:, :, 1:, 1:])


@pytest.mark.parametrize(
    ("type", "args", "error", "message"),
    [
        ("MaxPool", {}, ValueError, r"MaxPool\(x\) -> y: kernel, .* is needed"),
        ("MaxPool", {"kernel_h": 2}, ValueError, "kernel_h and kernel_w"),
        ("MaxPool", {"kernel": 0}, ValueError, "kernel is 0"),
        ("MaxPool", {"kernel": [2, 2]}, TypeError, r"kernel is \[2, 2\]"),
        ("MaxPool", {"kernels": 2}, TypeError, "kernels is 2"),
        ("MaxPool", {"kernels": [2, 2], "kernel": 3}, ValueError, "kernels and kernel"),
        ("MaxPool", {"kernels": [2]}, ValueError, "blob 'x' has shape .* 1 spatial"),
        ("MaxPool", {"kernels": [2] * 4}, ValueError, "at most 3"),
        ("MaxPool", {"kernels": [2] * 3, "stride": 2}, ValueError, r"strides are \(2, 2\)"),
        ("MaxPool", {"kernel": 2, "pads": [1, 1]}, ValueError, r"pads are \(1, 1\)"),
        ("MaxPool", {"kernel": 2, "pad": 2}, ValueError, "pad must be smaller"),
        ("MaxPool", {"kernel": 2, "pad": -1}, ValueError, "pad is -1"),
        ("MaxPool", {"kernel": 2, "dilation": 2}, ValueError, r"dilations are \(2, 2\)"),
        ("MaxPool", {"kernel": 2, "pad": 0, "legacy_pad": 2}, ValueError, "SAME takes none"),
        ("MaxPool", {"kernel": 2, "legacy_pad": 4}, ValueError, "legacy_pad is 4"),
        ("MaxPool", {"kernel": 2, "order": "CHWN"}, ValueError, "order is 'CHWN'"),
        ("MaxPool", {"kernel": 5, "stride": 2, "legacy_pad": 1}, ValueError, "no window fits"),
        ("AveragePool", {"global_pooling": 1, "stride": 2}, ValueError, "global_pooling takes"),
        ("LpPool", {"kernel": 2, "p": 0.0}, ValueError, "p is 0.0"),
        ("MaxPoolWithIndex", {"kernel": 2}, ValueError, r"must be \(X\) -> Y, Index"),
    ],
)
def test_refused_arguments(type, args, error, message):
    with pytest.raises(error, match=message):
        run(type, X, **args)


def test_refused_inputs():
    with pytest.raises(TypeError, match="blob 'x' has dtype int32"):
        run("MaxPool", X.astype("int32"), kernel=2)
    with pytest.raises(ValueError, match="must have 4 dimensions"):
        run("LpPool", X[0], kernels=[2])
    with pytest.raises(ValueError, match="cannot run in place"):
        workspace.RunOperatorOnce(core.CreateOperator("MaxPool", "x", "x", kernel=2))
