import numpy
import pytest
from support.checks import assert_same

from poolkit.compat import caffe2
from poolkit.compat.caffe2 import brew, core, workspace
from poolkit.compat.caffe2.model_helper import ModelHelper

X = numpy.arange(20.0, dtype="float32").reshape(1, 1, 4, 5)


def test_a_model_from_feeding_to_fetching():
    model = ModelHelper(name="lenet")
    y = brew.average_pool(model, brew.max_pool(model, "x", "a", kernel=2), "y", global_pooling=1)
    gradients = model.AddGradientOperators([y])
    assert gradients == {"x": "x_grad", "a": "a_grad", "y": "y_autogen_grad"}
    workspace.FeedBlob("x", X)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    for scale in (1, 2):
        workspace.FeedBlob("x", scale * X)
        workspace.RunNet(model.net)
        assert workspace.FetchBlob(y).item() == 12.5 * scale
    assert_same(workspace.FetchBlob("a_grad"), numpy.full((1, 1, 3, 4), 1 / 12, "float32"))
    with pytest.raises(RuntimeError, match="already called"):
        model.AddGradientOperators([y])


def test_only_brew_prefers_cudnn():
    model = ModelHelper()
    caffe2.max_pool(model, "x", "a")
    caffe2.average_pool(model, "x", "b", use_cudnn=True)
    brew.max_pool(model, "x", "c")
    brew.average_pool(model, "x", "d", use_cudnn=False)
    assert caffe2.max_pool_with_index(model, "x", core.BlobReference("e")) == "e"
    assert [(op.type, op.output, op.engine) for op in model.net.Proto().op] == [
        ("MaxPool", ["a"], ""),
        ("AveragePool", ["b"], "CUDNN"),
        ("MaxPool", ["c"], "CUDNN"),
        ("AveragePool", ["d"], ""),
        ("MaxPoolWithIndex", ["e", "e_index"], ""),
    ]


def test_the_nearest_scope_wins():
    model = ModelHelper(arg_scope={"order": "NHWC", "kernel": 1, "stride": 1})
    with brew.arg_scope([brew.max_pool], kernel=2, stride=2):
        with brew.arg_scope(brew.max_pool, kernel=3):
            brew.max_pool(model, "x", "a")
            brew.max_pool(model=model, blob_in="x", blob_out="b", kernel=4)
        brew.max_pool(model, "x", "c")
        brew.average_pool(model, "x", "d")
    brew.max_pool(model, "x", "e")
    ops = model.net.Proto().op
    steps = [(op.arg["kernel"], op.arg["stride"]) for op in ops]
    assert steps == [(3, 2), (4, 2), (2, 2), (1, 1), (1, 1)]
    assert {op.arg["order"] for op in ops} == {"NHWC"}


def test_names_are_made_unique():
    net, other = core.Net("twice"), core.Net("twice")
    assert net.Name() != other.Name()
    assert [net.Relu("x"), net.Relu("x")] == [f"{net}/Relu", f"{net}/Relu_2"]
    y, index = net.MaxPoolWithIndex("x", numpy.int64(2))
    assert (y, index) == (f"{net}/MaxPoolWithIndex:0", f"{net}/MaxPoolWithIndex:1")
    assert isinstance(y + "_grad", core.BlobReference)


def test_blobs_and_arguments_are_copies():
    x, kernels, net = X.copy(), [2, 2], core.Net("net")
    workspace.FeedBlob("x", x)
    net.MaxPool("x", "y", kernels=kernels)
    x[...], kernels[0], workspace.FetchBlob("x")[...] = 0, 3, 0
    workspace.RunNetOnce(net)
    assert_same(workspace.FetchBlob("y"), X[:, :, 1:, 1:])


def test_a_created_net_is_a_snapshot():
    net = core.Net("net")
    net.Tanh("x", "x")
    workspace.FeedBlob("x", X)
    workspace.CreateNet(net)
    net.Relu("x", "y")
    workspace.RunNet(net.Name(), num_iter=2)
    assert workspace.Blobs() == ["x"]
    assert_same(workspace.FetchBlob("x"), numpy.tanh(numpy.tanh(X)))
    with pytest.raises(RuntimeError, match="overwrite=True"):
        workspace.CreateNet(net)
    workspace.CreateNet(net, overwrite=True)
    workspace.RunNet(net)
    assert workspace.HasBlob("y")


def test_a_failed_run_changes_no_blob():
    net = core.Net("net")
    net.MaxPool(net.Tanh("x", "x"), "y", kernel=9)
    workspace.FeedBlob("x", X)
    with pytest.raises(ValueError, match="no window fits"):
        workspace.RunNetOnce(net)
    assert workspace.Blobs() == ["x"]
    assert_same(workspace.FetchBlob("x"), X)


def test_a_fork_leaves_its_fed_gradient_alone():
    net = core.Net("net")
    net.Relu(net.Relu("x", "y"), "z")
    net.AddGradientOperators({"y": "dy", "z": None})
    workspace.FeedBlob("x", numpy.asfortranarray([[1.0, -1.0], [1.0, 1.0]]))
    workspace.FeedBlob("dy", [[1.0, 2.0], [3.0, 4.0]])
    for _ in range(2):
        workspace.RunNetOnce(net)
        assert workspace.FetchBlob("x_grad").tolist() == [[2, 0], [4, 5]]


def test_skip_leaves_out_the_first_operators():
    net = core.Net("net")
    net.Tanh(net.Relu("x", "a"), "y")
    assert net.AddGradientOperators(["y"], skip=1).keys() == {"a", "y"}


def test_a_free_standing_gradient_operator():
    for name, array in {"x": [[[1.0, 3.0]]], "y": [[[2.0]]], "dy": [[[4.0]]]}.items():
        workspace.FeedBlob(name, array)
    op = core.CreateOperator("AveragePoolGradient", ["x", "y", "dy"], "dx", arg={"kernels": [2]})
    workspace.RunOperatorOnce(op)
    assert workspace.FetchBlob("dx").tolist() == [[[2, 2]]]
    workspace.FeedBlob("dy", [4.0])
    with pytest.raises(ValueError, match=r"blob 'dy' has shape \(1,\)"):
        workspace.RunOperatorOnce(op)


def test_refused_gradients_add_no_operator():
    net = core.Net("net")
    net.Relu(net.MaxPool("x", "y", kernel=2), "y")
    net.MaxPoolWithIndex("x", ["z", "index"], kernel=2)
    net.Sum(["x", "x"], "sum")
    for blob, message in {
        "y": "needs blob 'y', which a later operator overwrites",
        "index": "'index' holds indices",
        "sum": "Sum has no gradient",
        "absent": r"ys names \['absent'\]",
    }.items():
        with pytest.raises(RuntimeError, match=message):
            net.AddGradientOperators([blob])
    assert len(net.Proto().op) == 4


def run_once(*args, **kwargs):
    workspace.RunOperatorOnce(core.CreateOperator(*args, **kwargs))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: core.Net("net").Conv, AttributeError, "Conv is not a known operator"),
        (lambda: run_once("Conv", "x", "y"), RuntimeError, "Conv is not a known operator"),
        (lambda: run_once("Relu", "absent", "y"), RuntimeError, "blob 'absent'"),
        (lambda: run_once("Relu", X, "y"), TypeError, "inputs is array"),
        (lambda: workspace.FetchBlob("absent"), RuntimeError, "blob 'absent'"),
        (lambda: workspace.RunNet("absent"), RuntimeError, "net absent has not been created"),
        (lambda: workspace.RunNetOnce(ModelHelper()), TypeError, "such as model.net"),
        (lambda: workspace.FeedBlob("x", X, "cuda"), ValueError, "device_option is 'cuda'"),
        (lambda: workspace.FeedBlob("x", "text"), TypeError, "arr's dtype"),
        (lambda: brew.max_pool(core.Net("net"), "x", "y"), TypeError, "must be a ModelHelper"),
        (lambda: brew.arg_scope("max_pool").__enter__(), TypeError, "takes helpers of brew"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
