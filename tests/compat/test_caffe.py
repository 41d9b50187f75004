import numpy
import pytest
from compat.recorded import cases_of
from support.checks import assert_same

from poolkit import cudnn
from poolkit.compat import caffe
from poolkit.compat.caffe import PoolingLayer

CASES = cases_of("caffe")
X = numpy.arange(20.0, dtype="float32").reshape(1, 1, 4, 5)


def check(case, arrays, engine):
    layer = getattr(caffe, case["layer"] + "Layer")(engine=engine, **case["parameters"])
    x, expected = arrays.put(case["x"]), numpy.where(case.get("empty", False), numpy.nan, case["y"])
    assert layer.reshape(x.shape) == expected.shape
    if "mask" in case:
        y, mask = layer.forward(x, return_mask=True)
        assert_same(arrays.get(mask), case["mask"], exact=True)
    else:
        y = layer.forward(x)
    assert_same(arrays.get(y), expected, exact="mask" in case)
    assert_same(arrays.get(layer.backward(arrays.put(case["dy"]))), case["dx"])


def test_the_recordings_cover_every_layer():
    assert len(CASES) == 130
    assert {case["layer"] for case in CASES} == {"Pooling", "ReLU", "Sigmoid", "TanH"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["layer"])
def test_caffes_answers(case, host):
    check(case, host, "CAFFE")
    check(case, host, "CUDNN")


def test_caffes_answers_on_other_arrays(foreign):
    for case in CASES[:110:11] + CASES[-5:]:
        check(case, foreign, "CAFFE")
        check(case, foreign, "CUDNN")


HALVE = {"kernel_size": 3, "stride": 2}
KEEP = {"kernel_size": 3, "pad": 1}


@pytest.mark.parametrize(
    ("parameters", "channels", "size", "out"),
    [
        pytest.param(HALVE, 96, 55, 27, id="alexnet pool1"),
        pytest.param(HALVE, 256, 27, 13, id="alexnet pool2"),
        pytest.param(HALVE, 256, 13, 6, id="alexnet pool5"),
        pytest.param(HALVE, 64, 112, 56, id="googlenet pool1"),
        pytest.param(HALVE, 192, 56, 28, id="googlenet pool2"),
        pytest.param(KEEP, 192, 28, 28, id="googlenet inception_3a"),
        pytest.param(HALVE, 480, 28, 14, id="googlenet pool3"),
        pytest.param(KEEP, 480, 14, 14, id="googlenet inception_4a"),
        pytest.param(
            {"pool": "AVE", "kernel_size": 5, "stride": 3}, 512, 14, 4, id="googlenet loss1"
        ),
        pytest.param(HALVE, 832, 14, 7, id="googlenet pool4"),
        pytest.param(KEEP, 832, 7, 7, id="googlenet inception_5a"),
        pytest.param({"pool": "AVE", "kernel_size": 7}, 1024, 7, 1, id="googlenet pool5"),
    ],
)
def test_published_sizes(parameters, channels, size, out):
    layer = PoolingLayer(**parameters)
    assert layer.reshape((10, channels, size, size)) == (10, channels, out, out)


def test_rounding():
    def size(**parameters):
        return PoolingLayer(kernel_h=2, kernel_w=1, stride=3, **parameters).reshape((1, 1, 6, 5))

    assert size() == (1, 1, 3, 3)
    assert size(round_mode="FLOOR") == size(round_mode=1) == (1, 1, 2, 2)
    assert size(pad_h=1, pad_w=0) == (1, 1, 3, 2)


@pytest.mark.parametrize(
    ("layer", "descriptor"),
    [
        (PoolingLayer(pool="AVE", kernel_size=2, engine="CUDNN"), "PoolingDescriptor"),
        (PoolingLayer(pool="AVE", kernel_size=2), None),
        (PoolingLayer(pool="MAX", kernel_size=2, engine="CUDNN"), None),
        (caffe.ReLULayer(engine="CUDNN"), "ActivationDescriptor"),
        (caffe.ReLULayer(engine="CUDNN", negative_slope=0.5), None),
        (caffe.SigmoidLayer(engine=2), "ActivationDescriptor"),
        (caffe.TanHLayer(engine="CAFFE"), None),
    ],
)
def test_what_goes_through_cudnn(layer, descriptor, cudnn_calls):
    layer.backward(layer.forward(X))
    assert cudnn_calls == (
        [f"{descriptor}.forward", f"{descriptor}.backward"] if descriptor else []
    )


@pytest.mark.parametrize("engine", ["CAFFE", "CUDNN"])
def test_shapes_that_no_descriptor_holds(engine):
    layer = PoolingLayer(pool="AVE", kernel_size=2, engine=engine)
    assert layer.backward(layer.forward(X[:0])).shape == (0, 1, 4, 5)
    assert caffe.SigmoidLayer(engine=engine).forward(numpy.zeros(())) == 0.5


def test_a_window_without_a_winner_has_no_gradient():
    layer = PoolingLayer(kernel_size=1)
    y, mask = layer.forward(numpy.array([[[[1.0]], [[numpy.nan]]]]), return_mask=True)
    assert y.ravel().tolist() == [1, numpy.finfo("float64").min]
    assert mask.ravel().tolist() == [0, -1]
    assert layer.backward(numpy.ones_like(y)).ravel().tolist() == [1, 0]


def test_a_mask_is_exact_or_refused():
    layer = PoolingLayer(global_pooling=True)
    with pytest.raises(ValueError, match="float32 holds positions only up to 16777216"):
        layer.forward(numpy.broadcast_to(X[0, 0, 0, 0], (1, 1, 4097, 4096)), return_mask=True)
    with pytest.raises(TypeError, match="x has dtype float16"):
        layer.forward(X.astype("float16"), return_mask=True)


def test_fields_as_people_write_them():
    layer = PoolingLayer(pool="ave", kernel_size=numpy.int32(2), engine="cudnn", round_mode="ceil")
    assert_same(layer.forward(X), PoolingLayer(pool=1, kernel_h=2, kernel_w=2).forward(X))


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        ({"pool": "STOCHASTIC", "kernel_size": 2}, ValueError, "pool is STOCHASTIC"),
        ({"pool": 2, "kernel_size": 2}, ValueError, "pool is STOCHASTIC"),
        ({"pool": 3, "kernel_size": 2}, ValueError, "pool is 3"),
        ({}, ValueError, "kernel_size, or kernel_h and kernel_w"),
        ({"kernel_h": 2}, ValueError, "both kernel_h and kernel_w"),
        ({"kernel_size": 2, "kernel_h": 2, "kernel_w": 2}, ValueError, "kernel_size or both"),
        ({"kernel_size": 2, "stride_w": 2}, ValueError, "both stride_h and stride_w"),
        ({"kernel_size": 2, "pad": 1, "pad_h": 1}, ValueError, "pad or both"),
        ({"kernel_size": 0}, ValueError, "kernel_size is 0"),
        ({"kernel_size": (2, 2)}, TypeError, r"kernel_size is \(2, 2\)"),
        ({"kernel_size": 2, "pad": 2}, ValueError, "pad must be smaller"),
        ({"kernel_size": 2, "global_pooling": True}, ValueError, "global_pooling takes no kernel"),
        ({"stride": 2, "global_pooling": True}, ValueError, "global_pooling takes"),
        ({"kernel_size": 2, "engine": "MKL"}, ValueError, "engine is 'MKL'"),
        ({"kernel_size": 5}, ValueError, r"no window fits in x of shape \(1, 1, 4, 5\)"),
    ],
)
def test_refused_parameters(parameters, error, message):
    with pytest.raises(error, match=message):
        PoolingLayer(**parameters).forward(X)


@pytest.mark.parametrize("engine", ["CAFFE", "CUDNN"])
def test_refused_calls(engine):
    layer = PoolingLayer(pool="AVE", kernel_size=2, engine=engine)
    with pytest.raises(RuntimeError, match="needs a forward pass first"):
        layer.backward(X)
    with pytest.raises(ValueError, match="num, channels, height, width"):
        layer.forward(X[0])
    with pytest.raises(ValueError, match="AVE pooling has no mask"):
        layer.forward(X, return_mask=True)
    y = layer.forward(X)
    with pytest.raises(ValueError, match="dy has shape"):
        layer.backward(X)
    with pytest.raises(TypeError, match="dy has dtype float64"):
        layer.backward(y.astype(float))


def test_descriptor_helpers():
    propagate, tensor = cudnn.NanPropagation.PROPAGATE, caffe.createTensor4dDesc()
    caffe.setTensor4dDesc(tensor, 2, 3, 4, 5)
    assert tensor.get() == (cudnn.DataType.FLOAT, (2, 3, 4, 5), (60, 20, 5, 1))
    caffe.setTensor4dDesc(tensor, 2, 3, 4, 5, 60, 1, 15, 3, dtype="float64")
    assert tensor.get() == (cudnn.DataType.DOUBLE, (2, 3, 4, 5), (60, 1, 15, 3))
    filter = caffe.createFilterDesc(8, 3, 5, 7)
    assert filter.get() == (cudnn.DataType.FLOAT, cudnn.TensorFormat.NCHW, (8, 3, 5, 7))
    pool = caffe.createPoolingDesc("MAX", 5, 6, 1, 2, 3, 4)
    assert pool.get() == (cudnn.PoolingMode.MAX, propagate, (5, 6), (1, 2), (3, 4))
    tanh = caffe.createActivationDescriptor(cudnn.ActivationMode.TANH)
    assert tanh.get()[:3] == (cudnn.ActivationMode.TANH, propagate, 0)
    with pytest.raises(ValueError, match="poolmethod is STOCHASTIC"):
        caffe.createPoolingDesc("STOCHASTIC", 2, 2, 0, 0, 1, 1)


@pytest.mark.parametrize("prefix", ["", "CuDNN"])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [("ReLU", {}), ("ReLU", {"negative_slope": 0.25}), ("Sigmoid", {}), ("TanH", {})],
)
def test_an_activation_in_place_gives_the_same(prefix, name, parameters):
    x, dy = numpy.random.default_rng(0).standard_normal((2, 3, 7))
    plain = getattr(caffe, f"{name}Layer")(**parameters)
    y, dx = plain.forward(x), plain.backward(dy)
    layer = getattr(caffe, f"{prefix}{name}Layer")(**parameters)
    assert layer._use_cudnn == bool(prefix)
    assert layer.forward(x, out=x) is x and layer.backward(dy, out=dy) is dy
    assert (x == y).all() and (dy == dx).all()


def test_a_negative_slope_is_refused_in_place():
    layer, x = caffe.ReLULayer(negative_slope=-1.0), numpy.array([-2.0, 3.0])
    with pytest.raises(ValueError, match="must not be negative in place"):
        layer.forward(x, out=x[:])
    assert layer.forward(x, out=numpy.empty(2)).tolist() == [2, 3] and x[0] == -2
