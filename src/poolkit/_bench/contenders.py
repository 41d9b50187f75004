"""Who is timed on layers: poolkit's fronts, and the libraries that people use instead."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy

import poolkit
from poolkit._arrays.base import Array
from poolkit._problem.axis import Windows

from .devices import Call
from .rows import Row


class Unsupported(Exception):
    """The contender has no way to express a row."""


class Entry(NamedTuple):
    """`forward()` gives y. `training(dy)` runs both passes and gives dx.

    judges: whether its results are exact enough, and break ties as ours do, to check ours by.
    """

    forward: Call
    training: Callable[[Array], Array] | None = None
    judges: bool = True

    @classmethod
    def of_unpooling(cls, unpool: Callable[[Array], Array]) -> "Entry":
        """Unpooling y gives what a max's gradient would, so it is called and checked as one."""
        return cls(lambda: None, unpool)


def require(condition: object, lacking: str) -> None:
    if not condition:
        raise Unsupported(f"has no {lacking}")


def require_common_kind(row: Row) -> None:
    require(row.pool.kind in ("max", "avg"), f"{row.pool.kind} pooling in this benchmark")
    require(not (row.problem.borders or row.problem.counts), "such option")


def _require_network_layer(row: Row) -> None:
    require(row.layout != "image" and len(row.shape) <= 5, "such layout")
    require_common_kind(row)


def fixed_windows(row: Row) -> list[Windows]:
    """The row's axes for a library without adaptive pooling."""
    windows = []
    for axis in row.problem.axes:
        length, uneven = divmod(axis.size, axis.out)
        require(bool(axis.regular) or not uneven, "adaptive pooling")
        windows.append(axis.regular or Windows(axis.size, axis.out, length, length))
    return windows


def _geometry(row: Row) -> list[tuple[int, ...]]:
    """The window, stride, padding and dilation, as the network libraries take them."""
    axes = [(axis.window, axis.stride, axis.before, axis.dilation) for axis in fixed_windows(row)]
    geometry = list(zip(*axes, strict=True))
    require(row.pool.kind == "max" or max(geometry[-1]) == 1, "dilated average")
    return geometry


def torch_function(functional: Any, row: Row) -> Callable[[Array], Array]:
    """The row as a call to `torch.nn.functional`, or to a module like it."""
    _require_network_layer(row)
    pool, axes = row.pool, row.problem.axes
    name = f"{pool.kind}_pool{len(axes)}d"
    arguments: tuple[Any, ...]
    if pool.window is None:
        name, arguments = f"adaptive_{name}", (tuple(axis.out for axis in axes),)
    else:
        window, stride, padding, dilation = _geometry(row)
        require(all(2 * p <= k for k, p in zip(window, padding, strict=True)), "such padding")
        if pool.kind == "max":
            arguments = window, stride, padding, dilation, pool.ceil_mode
        else:
            arguments = window, stride, padding, pool.ceil_mode, pool.count_include_pad
    function = getattr(functional, name)
    return lambda x: function(x, *arguments)


def with_autograd(function: Callable[[Array], Array], x: Array) -> Entry:
    import torch

    forward = functools.partial(function, x)
    if not x.is_floating_point():
        return Entry(forward)
    leaf = x.detach().requires_grad_()
    return Entry(forward, lambda dy: torch.autograd.grad(function(leaf), leaf, dy)[0])


def ours(row: Row, x: Array) -> Entry:
    """Through `poolkit.torch.functional` where PyTorch could say the same, or else `Pool`."""
    if row.enabled:
        return _pytorchs_own(row, x, poolkit.torch.enable)
    if not isinstance(x, numpy.ndarray) and x.is_floating_point():
        functional = importlib.import_module("poolkit.torch.functional")
        try:
            return with_autograd(torch_function(functional, row), x)
        except Unsupported:
            pass
    where = row.where(x)
    forward = functools.partial(row.pool, x, where=where)
    return Entry(forward, lambda dy: row.pool.vjp(x, where=where)[1](dy))


def _pytorchs_own(row: Row, x: Array, switch: Callable[[], None]) -> Entry:
    """Contenders take turns, so each call first sees that the right kernels are in place."""
    import torch

    function = torch_function(torch.nn.functional, row)

    def switched(x: Array) -> Array:
        switch()
        return function(x)

    return with_autograd(switched, x)


def _composed(row: Row, x: Array) -> Callable[[Array], Array]:
    """The row in PyTorch, where a mask, a mirrored border or a variance takes several calls."""
    from torch.nn import functional

    pool, where = row.pool, row.where(x)
    if where is not None:
        return lambda x: (x * where).sum(1, keepdim=True) / where.sum(1, keepdim=True)
    if pool.border == "mirror":
        inner = torch_function(functional, replace(row, pool=replace(pool, padding=0, border=None)))
        sides = [axis.before for axis in fixed_windows(row)[::-1] for _ in range(2)]
        return lambda x: inner(functional.pad(x, sides, "reflect"))
    if pool.kind in ("var", "std"):
        mean = torch_function(functional, replace(row, pool=replace(pool, kind="avg")))

        def variance(x: Array) -> Array:
            return mean(x * x) - mean(x) ** 2

        return variance if pool.kind == "var" else lambda x: variance(x).sqrt()
    return torch_function(functional, row)


def eager(row: Row, x: Array) -> Entry:

    if row.enabled:
        return _pytorchs_own(row, x, poolkit.torch.disable)
    return with_autograd(_composed(row, x), x)


def compiled(row: Row, x: Array) -> Entry:
    import torch

    function = _composed(row, x)
    # Else Dynamo would count the rows as recompiles of one function, and give up after eight.
    torch.compiler.reset()
    return with_autograd(torch.compile(function, fullgraph=True, dynamic=False), x)


@functools.cache
def _handle(device: str, engine: str) -> Any:
    return poolkit.cudnn.Handle(device=device, engine=engine)


def descriptors(engine: str, row: Row, x: Array) -> Entry:
    """Through `poolkit.cudnn`, on its own kernels or on NVIDIA's."""
    _require_network_layer(row)
    cudnn, (window, stride, padding, dilation) = poolkit.cudnn, _geometry(row)
    require(max(dilation) == 1, "dilation")
    if flat := len(window) == 1:  # cuDNN pools no fewer than two axes
        window, stride, padding = (1, *window), (1, *stride), (0, *padding)
    counted = "INCLUDE" if row.pool.count_include_pad else "EXCLUDE"
    mode = "MAX" if row.pool.kind == "max" else f"AVERAGE_COUNT_{counted}_PADDING"
    pool = cudnn.PoolingDescriptor(
        cudnn.PoolingMode[mode], cudnn.NanPropagation.PROPAGATE, window, padding, stride
    )
    handle = _handle(str(x.device), engine)
    new_y, new_dx = (_allocator(row, x, shape) for shape in (row.problem.out_shape, row.shape))

    def lifted(*arrays: Array) -> Any:
        return [array[:, :, None] for array in arrays] if flat else arrays

    def forward() -> Array:
        y = new_y()
        pool.forward(handle, *lifted(x, y))
        return y

    def training(dy: Array) -> Array:
        y, dx = forward(), new_dx()
        pool.backward(handle, *lifted(y, dy, x, dx))
        return dx

    return Entry(forward, training)


def _allocator(row: Row, x: Array, shape: tuple[int, ...]) -> Call:
    in_memory, back = [shape[axis] for axis in row.order], row.inverse_order
    if isinstance(x, numpy.ndarray):
        return lambda: numpy.empty(in_memory, x.dtype).transpose(back)
    return lambda: x.new_empty(in_memory).permute(back)


def _in_memory_order(row: Row, x: Array) -> Array:
    """For the inference engines, which take only row-major arrays."""
    _require_network_layer(row)
    require(row.dtype != "bfloat16", "bfloat16")
    return numpy.asarray(x).transpose(row.order)


def onnx_runtime(row: Row, x: Array) -> Entry:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnx import helper

    x, pool, axes = _in_memory_order(row, x), row.pool, fixed_windows(row)
    op, options = "MaxPool" if pool.kind == "max" else "AveragePool", dict[str, Any]()
    if pool.window is None and all(axis.out == 1 for axis in axes):
        op = f"Global{op}"
    else:
        window, stride, padding, dilation = _geometry(row)
        options.update(kernel_shape=window, strides=stride, pads=padding * 2)
        options.update(ceil_mode=int(pool.ceil_mode))
        if pool.kind == "max":
            options.update(dilations=dilation)
        else:
            options.update(count_include_pad=int(pool.count_include_pad))
    nodes = [
        helper.make_node("Transpose", ["x"], ["planes"], perm=row.inverse_order),
        helper.make_node(op, ["planes"], ["pooled"], **options),
        helper.make_node("Transpose", ["pooled"], ["y"], perm=row.order),
    ]
    if row.layout == "first":
        nodes = [helper.make_node(op, ["x"], ["y"], **options)]
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    ends = [
        [helper.make_tensor_value_info(n, element, s)] for n, s in (("x", x.shape), ("y", None))
    ]
    graph = helper.make_graph(nodes, "row", ends[0], ends[1])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = poolkit.get_num_threads(), 4
    # Its idle workers would otherwise spin through the next contender's sample.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
    )
    back = row.inverse_order
    return Entry(lambda: session.run(None, {"x": x})[0].transpose(back))


def openvino(row: Row, x: Array) -> Entry:
    # Importing its model converter starts its telemetry, and it does without if that fails.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino
    from openvino import opset14 as ops

    x, pool, axes = _in_memory_order(row, x), row.pool, row.problem.axes
    source = ops.parameter(list(x.shape), x.dtype)
    planes = ops.transpose(source, list(row.inverse_order))
    if pool.window is not None:
        window, stride, padding, dilation = map(list, _geometry(row))
        rounding = "ceil_torch" if pool.ceil_mode else "floor"
        if pool.kind == "max":
            pooled = ops.max_pool(planes, stride, dilation, padding, padding, window, rounding)
        else:
            real_only = not pool.count_include_pad
            pooled = ops.avg_pool(planes, stride, padding, padding, window, real_only, rounding)
    elif all(axis.out == 1 for axis in axes):
        reduce = ops.reduce_max if pool.kind == "max" else ops.reduce_mean
        pooled = reduce(planes, list(row.problem.dims), keep_dims=True)
    else:
        sizes = numpy.array([axis.out for axis in axes], "int32")
        pooled = getattr(ops, f"adaptive_{pool.kind}_pool")(planes, sizes)
    model = openvino.Model([ops.transpose(pooled.output(0), list(row.order))], [source])
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": poolkit.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    back = row.inverse_order
    return Entry(lambda: request.infer(x, share_inputs=True, share_outputs=True)[0].transpose(back))
