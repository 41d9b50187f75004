"""`poolkit.onnx` against ONNX's node cases, shape inference and evaluator, and other runtimes."""

import collections
import itertools
import warnings

import numpy
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from packaging.version import Version

import poolkit.onnx
from poolkit._plan import Plan
from poolkit.onnx import run_node

X = numpy.arange(1, 6, dtype="float32").reshape(1, 1, 5)


def node(op_type, inputs=("x",), outputs=("y",), **attributes):
    return helper.make_node(op_type, inputs, outputs, **attributes)


def model(nodes, shape, opset=22, **extra):
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    graph = helper.make_graph(nodes, "g", [x], [helper.make_empty_tensor_value_info("y")], **extra)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


@pytest.fixture(scope="module")
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases(None) if "pool" in case.name}


def check_node_case(case):
    (only,), ((inputs, expected),) = case.model.graph.node, case.data_sets
    evaluator = ReferenceEvaluator(case.model, new_ops=poolkit.onnx.OPS)
    for outputs in (
        run_node(only, inputs, case.model.opset_import[0].version),
        evaluator.run(None, dict(zip(only.input, inputs, strict=True))),
    ):
        for actual, wanted in zip(outputs, expected, strict=True):
            numpy.testing.assert_allclose(
                actual, wanted, case.rtol, case.atol, err_msg=case.name, strict=True
            )


BEFORE_1_24 = Version(onnx.__version__).release < (1, 24)
OVERHANG_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
OUTPUT_SHAPE_CASE = "test_maxunpool_export_with_output_shape"
# ONNX 1.23 and 1.24 disagree on these, so each has a test of its own.
DISPUTED_CASES = {OVERHANG_CASE, OUTPUT_SHAPE_CASE}


def test_every_other_pooling_case_of_onnx(node_cases):
    ran = collections.Counter()
    for case in node_cases.values():
        if case.name not in DISPUTED_CASES:
            check_node_case(case)
            ran[case.model.graph.node[0].op_type] += 1
    count, without_a_case = (53, {"GlobalLpPool"}) if BEFORE_1_24 else (63, set())
    assert set(ran) == {op.__name__ for op in poolkit.onnx.OPS} - without_a_case
    assert ran.total() >= count - len(DISPUTED_CASES)


@pytest.mark.xfail(
    not BEFORE_1_24,
    reason="ONNX 1.24 counts overhang as padding, unlike ONNX 1.23, ONNX Runtime and PyTorch",
    raises=AssertionError,
    strict=True,
)
def test_onnxs_case_of_a_mean_that_overhangs(node_cases):
    check_node_case(node_cases[OVERHANG_CASE])


@pytest.mark.xfail(
    BEFORE_1_24,
    reason="ONNX 1.23's indices count in the default output, and not in `output_shape`",
    raises=AssertionError,
    strict=True,
)
def test_onnxs_case_of_unpooling_to_a_given_shape(node_cases):
    check_node_case(node_cases[OUTPUT_SHAPE_CASE])


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes"),
    [
        ("MaxPool", 12, {"dilations": [2]}),
        ("AveragePool", 11, {}),
        ("AveragePool", 17, {"count_include_pad": 1}),
        ("AveragePool", 22, {"count_include_pad": 1, "dilations": [2]}),
        ("LpPool", 18, {}),
    ],
)
def test_ceil_mode_agrees_with_onnx_runtime(op_type, opset, attributes, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    for pads in [0, 0], [1, 1], [0, 2]:
        pool = node(op_type, kernel_shape=[3], strides=[3], pads=pads, ceil_mode=1, **attributes)
        network = model([pool], None, opset)
        network.ir_version = 10
        session = onnxruntime.InferenceSession(network.SerializeToString())
        for size in range(5, 8):
            x = numpy.arange(1, size + 1, dtype="float32").reshape(1, 1, size)
            (actual,), (expected,) = run_node(pool, [x], opset), session.run(None, {"x": x})
            numpy.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


class GlobalLpPool(OpRun):
    """The evaluator of ONNX 1.23.0 has none."""

    def _run(self, x, p):
        return ((abs(x) ** p).sum((2, 3), keepdims=True) ** (1 / p),)


def test_a_whole_model(monkeypatch):
    rng = numpy.random.default_rng(0)
    weights = numpy_helper.from_array(rng.standard_normal((4, 3, 3, 3), "float32"), "w")
    halves = {"kernel_shape": [2, 2], "strides": [2, 2]}
    network = model(
        [
            node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
            node("MaxPool", ["a"], ["b", "i"], **halves),
            node("MaxUnpool", ["b", "i"], ["c"], **halves),
            node("AveragePool", ["c"], ["d"], kernel_shape=[3, 3], pads=[1] * 4),
            node("LpPool", ["d"], ["e"], p=3, **halves),
            node("GlobalMaxPool", ["e"], ["f"]),
            node("GlobalAveragePool", ["e"], ["g"]),
            node("GlobalLpPool", ["e"], ["h"]),
            node("Concat", ["f", "g", "h"], ["y"], axis=1),
        ],
        (2, 3, 8, 12),
        initializer=[weights],
    )
    feeds, runs, run = {"x": rng.standard_normal((2, 3, 8, 12), "float32")}, [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda *arguments: runs.append(run(*arguments)))
    (actual,) = ReferenceEvaluator(network, new_ops=poolkit.onnx.OPS).run(None, feeds)
    (expected,) = ReferenceEvaluator(network, new_ops=[GlobalLpPool]).run(None, feeds)
    numpy.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)
    assert len(runs) == 7


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_sizes_in_every_opset_are_those_that_onnx_infers_for_22(op_type):
    sizes = collections.defaultdict(set)
    options = [{"pads": pads} for pads in ([0, 0], [1, 1], [0, 5])]
    options += [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]
    for opset, ceil_mode, option in itertools.product([18, 21, 22], [0, 1], options):
        pool = node(op_type, kernel_shape=[2], strides=[2], ceil_mode=ceil_mode, **option)
        inferred = onnx.shape_inference.infer_shapes(model([pool], X.shape, 22))
        dims = inferred.graph.output[0].type.tensor_type.shape.dim
        evaluator = ReferenceEvaluator(model([pool], X.shape, opset), new_ops=poolkit.onnx.OPS)
        (y,) = evaluator.run(None, {"x": X})
        assert list(y.shape) == [dim.dim_value for dim in dims], (opset, pool)
        sizes[opset].add(y.shape[2])
    assert sizes == {opset: {2, 3, 4, 5} for opset in (18, 21, 22)}


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes", "expected"),
    [
        ("MaxPool", 21, {"pads": [1, 1], "ceil_mode": 1}, [1, 3, 5]),
        ("MaxPool", 22, {"pads": [1, 1], "ceil_mode": 1}, [1, 3, 5]),
        ("MaxPool", 22, {"auto_pad": "VALID", "ceil_mode": 1}, [2, 4]),
        ("MaxPool", 22, {"auto_pad": "SAME_LOWER"}, [1, 3, 5]),
        ("MaxPool", 22, {"auto_pad": "same_upper", "dilations": [3]}, [3, 5, 4]),
        ("AveragePool", 1, {"pads": [1, 0]}, [1, 2.5, 4.5]),
        ("AveragePool", 7, {"pads": [1, 0], "count_include_pad": 1}, [0.5, 2.5, 4.5]),
        ("AveragePool", 22, {"ceil_mode": 1, "count_include_pad": 1}, [1.5, 3.5, 5]),
        ("AveragePool", 19, {"pads": [1, 1], "ceil_mode": 1}, [1, 2.5, 4.5]),
        ("AveragePool", 22, {"ceil_mode": 1}, [1.5, 3.5, 5]),
        ("AveragePool", 22, {"auto_pad": "SAME_UPPER", "count_include_pad": 1}, [1.5, 3.5, 2.5]),
        ("LpPool", 1, {"p": 0.5}, [(1 + 2**0.5) ** 2, (3**0.5 + 2) ** 2]),
        ("LpPool", 18, {"p": 1, "ceil_mode": 1}, [3, 7, 5]),
    ],
)
def test_corners(op_type, opset, attributes, expected):
    (y,) = run_node(node(op_type, kernel_shape=[2], strides=[2], **attributes), [X], opset)
    numpy.testing.assert_allclose(y[0, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("storage_order", [0, 1])
def test_indices_run_over_the_whole_tensor(storage_order):
    x = numpy.random.default_rng(0).permutation(360).astype("float32").reshape(2, 3, 3, 4, 5)
    attributes = {"kernel_shape": [2, 2, 2], "pads": [0, 0, 0, 0, 0, 2]}
    pool = node("MaxPool", outputs=["y", "i"], storage_order=storage_order, **attributes)
    y, indices = run_node(pool, [x])
    stored = x.transpose(0, 1, 4, 3, 2) if storage_order else x
    assert indices.dtype == "int64" and (indices[..., -1] == -1).all()
    numpy.testing.assert_array_equal(stored.ravel()[indices[..., :-1]], y[..., :-1])


def test_optional_inputs_and_outputs_may_be_left_unnamed():
    assert len(run_node(node("MaxPool", outputs=["y", ""], kernel_shape=[2]), [X], 7)) == 1
    unpool = node("MaxUnpool", ["x", "i", ""], kernel_shape=[2], pads=[1, 1])
    (y,) = run_node(unpool, [X, [[[3, 0, 3, -1, 1]]], None])
    assert y.tolist() == [[[2, 5, 0, 3]]]


def test_an_empty_batch():
    y, indices = run_node(node("MaxPool", outputs=["y", "i"], kernel_shape=[2]), [X[:0]])
    (x,) = run_node(node("MaxUnpool", ["y", "i"], kernel_shape=[2]), [y, indices])
    assert (y.shape, indices.shape, x.shape) == ((0, 1, 4), (0, 1, 4), (0, 1, 5))


def windowed(op_type="MaxPool", **attributes):
    return node(op_type, **{"kernel_shape": [2]} | attributes)


INDICES = numpy.arange(5).reshape(X.shape)
UNPOOL = windowed("MaxUnpool")


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "must be an onnx.NodeProto", ("MaxPool", [X])),
        (ValueError, "node is a 'Relu'", (node("Relu"), [X])),
        (ValueError, "domain 'other'", (windowed(domain="other"), [X])),
        (ValueError, "opset is 8, but .* no MaxUnpool", (UNPOOL, [X, INDICES], 8)),
        (ValueError, "opset is 1000", (windowed(), [X], 1000)),
        (ValueError, "dilations .* opset 18", (windowed("AveragePool", dilations=[2]), [X], 18)),
        (ValueError, "opset 7 gives 1", (windowed(outputs=["y", "i"]), [X], 7)),
        (TypeError, "X has dtype int8", (windowed(), [X.astype("int8")], 11)),
        (TypeError, "must be a list of arrays", (windowed(), X)),
        (ValueError, "inputs has 2 entries", (windowed(), [X, X])),
        (ValueError, r"X has shape \(1, 5\)", (windowed(), [X[0]])),
        (ValueError, "kernel_shape is missing", (node("MaxPool"), [X])),
        (ValueError, r"pads is \[1\], .* 2 integers", (windowed(pads=[1]), [X])),
        (ValueError, "strides is .* at least 1", (windowed(strides=[0]), [X])),
        (ValueError, "with auto_pad VALID", (windowed(pads=[1, 1], auto_pad="VALID"), [X])),
        (ValueError, "auto_pad is 'SAME'", (windowed(auto_pad="SAME"), [X])),
        (ValueError, r"kernel_shape is \[6\], .* X of shape", (windowed(kernel_shape=[6]), [X])),
        (ValueError, "p is 0", (node("GlobalLpPool", p=0), [X])),
        (ValueError, "I holds 8", (UNPOOL, [X, 2 * INDICES])),
        (ValueError, "I has shape", (UNPOOL, [X, INDICES[0]])),
        (TypeError, "I has dtype int32", (UNPOOL, [X, INDICES.astype("int32")])),
        (ValueError, r"output_shape is \[2, 1, 6\]", (UNPOOL, [X, INDICES, [2, 1, 6]])),
        (ValueError, "leaves no output", (windowed("MaxUnpool", pads=[3, 3]), [X, INDICES])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_nodes_are_named(error, message, arguments):
    with pytest.raises(error, match=message):
        run_node(*arguments)
