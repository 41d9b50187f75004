"""For each way into poolkit: which problems it can state, and how it states and runs one."""

import functools
import importlib
import itertools
import random
from dataclasses import replace

import numpy
from engine.test_schedules import device_and_bench, forced
from support import masks, prologues
from support.cases import FLOATS, KINDS

import poolkit
from poolkit import _reference
from poolkit._cpu import device as cpu
from poolkit._gpu import device as gpu
from poolkit._problem.axis import Bins
from poolkit._problem.borders import MODES
from poolkit._problem.dtypes import BFLOAT16, BOOL, DTYPES, FLOAT64, INT8, UINT8
from poolkit._problem.problem import Reduction

from .arrays import Cupy, Dask, Jax, Numpy, Torch
from .front import Front
from .windowless import Activations, Unpooling


def _each(problem, *fields):
    return [[getattr(axis, field) for axis in problem.axes] for field in fields]


def _is_adaptive(problem):
    return isinstance(problem.axes[0], Bins)


def _counting(drawn, padding):
    """A mean that counts its real taps, or else as `padding` says."""
    return Reduction("avg", divisor="real" if drawn.divisor == "real" else padding)


class Own(Front):
    """`Pool`, and the functions."""

    kinds, dtypes, adapts = KINDS, DTYPES.values(), True

    def axis(self, axis, problem):
        return axis

    def reduction(self, problem):
        drawn = problem.reduction
        divisor = "padded" if drawn.divisor == "window" else drawn.divisor
        return Reduction(drawn.kind, drawn.skip_nan, divisor, drawn.p)

    def result(self, problem):
        return problem.result

    def roundings(self, problem):
        return ["floor", "ceil_drop"]

    def run(self, trial, ceil):
        problem, views = trial.problem, self.arrays.has_views
        kind, options = self._options(trial, ceil)
        x, brings_out = trial.put(trial.x), views and trial.chance(0.8)
        if trial.trains and self._arrays is not Dask:
            outputs, backward = poolkit.Pool(kind, **options).vjp(x)
            out = trial.output(trial.x) if brings_out else None
            dx = backward(trial.put(trial.dy), out=out)
            trial.expect_dx(out if brings_out else dx)
        else:
            out = trial.output(trial.dy) if brings_out else None
            name = "adaptive_" * _is_adaptive(problem) + kind + "_pool"
            if hasattr(poolkit, name):
                outputs = getattr(poolkit, name)(x, **options, out=out)
            else:
                outputs = poolkit.Pool(kind, **options)(x, out=out)
        trial.expect_outputs(outputs)

    def _options(self, trial, ceil):
        problem, reduction = trial.problem, trial.problem.reduction
        options = {"nan": "skip" if reduction.skip_nan else "propagate"}
        if _is_adaptive(problem):
            options["output_size"] = problem.out_shape[2:]
        else:
            names = "window", "stride", "dilation"
            options |= zip(names, _each(problem, *names), strict=True)
            options["padding"] = [(axis.before, axis.after) for axis in problem.axes]
            options["ceil_mode"] = ceil
        if trial.has_indices:
            options["return_indices"] = True
        if reduction.kind == "lp":
            options["p"] = reduction.p
        if reduction.kind in ("avg", "sum"):
            options["dtype"] = problem.result.name
        if reduction.divisor == "padded":
            options["count_include_pad"] = True
        elif reduction.divisor != "real":
            options["divisor"] = reduction.divisor
        return reduction.kind, options

    def takes(self, layer):
        """`adaptive_avg_pool` has no divisor."""
        problem = layer.example.problem
        return not _is_adaptive(problem) or problem.reduction.divisor == "real"


class Fused(Own):
    """`Pool` with a scale, a shift or an activation."""

    dtypes = FLOATS

    def run(self, trial, ceil):
        problem, (kind, options) = trial.problem, self._options(trial, ceil)
        seed = trial.choice(range(1 << 30))
        activation, operands = prologues.draw(seed, problem.shape, problem.dims, problem.dtype)
        pool, x = poolkit.Pool(kind, **options, activation=activation), trial.put(trial.x)
        given = {name: trial.put(operand) for name, operand in operands.items()}
        known = problem, activation, trial.x, operands
        if trial.trains and self._arrays is not Dask:
            outputs, backward = pool.vjp(x, **given)
            gradients = backward(trial.put(trial.dy))
            dx, *others = gradients if given else [gradients]
            others = [self.arrays.get(each) for each in others if each is not None]
            found = dict(zip(operands, others, strict=True))
            prologues.check_gradients(*known, trial.dy, self.arrays.get(dx), found)
            trial.compared += ["dx", *[f"d{name}" for name in found]]
        else:
            outputs = pool(x, **given)
        outputs = outputs if trial.has_indices else [outputs]
        prologues.check_results(*known, *map(self.arrays.get, outputs))
        trial.compared += ["y", "indices"][: len(outputs)]


class Masked(Own):
    """`Pool` with borders, a mask or a least count. Some kinds become variances and medians."""

    def run(self, trial, ceil):
        kind, options = self._options(trial, ceil)
        if kind == "lp" and trial.chance(0.5):
            kind, options["ddof"] = trial.choice(["var", "std"]), trial.choice([0, 1])
            del options["p"]
        if kind == "min" and not trial.has_indices and trial.chance(0.5):
            kind, options["method"] = "median", "lower"
        if not _is_adaptive(trial.problem) and trial.chance(0.6):
            border = [trial.choice([*MODES, None]) for _ in trial.problem.axes]
            if kind == "median":  # which has a schedule for borders on all axes
                border = border[:1] * len(border)
            options |= {"border": border, "cval": int(any(border))}
        if trial.chance(0.4):
            options |= {"min_count": trial.choice([0, 2, 3]), "empty": 1}
        pool, where = poolkit.Pool(kind, **options), masks.mask_for(trial.case.seed, trial.x.shape)
        named = {"x": trial.x, "where": where} if trial.chance(0.6) else {"x": trial.x}
        problem = pool._fused_forward(named).problem
        given = {name: trial.put(array) for name, array in named.items()}
        if trial.trains and self._arrays is not Dask:
            outputs, backward = pool.vjp(**given)
            dx = backward(trial.put(trial.dy))
            trial.expect("dx", dx, _reference.backward(problem, trial.x, trial.dy, where))
        else:
            outputs = pool(**given)
        y, *indices = outputs if trial.has_indices else [outputs]
        trial.expect("y", y, _reference.forward(problem, trial.x, where), kind in ("max", "min"))
        for each in indices:
            trial.expect("indices", each, _reference.indices(problem, trial.x, where=where))


class Ordered(Own):
    """Quantiles and the mode, in the place of the kinds that are drawn."""

    def reduction(self, problem):
        drawn = problem.reduction
        if drawn.kind in ("max", "avg"):
            return Reduction("mode" if drawn.kind == "max" else "median", drawn.skip_nan)
        method = {"min": "nearest", "sum": "linear", "lp": "midpoint"}[drawn.kind]
        return Reduction("quantile", drawn.skip_nan, q=1 / (1 + drawn.p), method=method)

    def result(self, problem):
        kind, dtype = problem.reduction.kind, problem.dtype
        if kind in ("avg", "sum", "lp") and dtype.bits == 64 and not dtype.is_float:
            return FLOAT64  # interpolation is good to 53 bits, and integers are compared exactly
        return dtype if kind == "max" else problem.result

    def _options(self, trial, ceil):
        kind, options = super()._options(trial, ceil)
        reduction = trial.problem.reduction
        if kind == "quantile":
            options |= {"q": reduction.q, "method": reduction.method}
        if kind != "mode" and trial.problem.result is not BOOL:
            options["dtype"] = trial.problem.result.name
        return kind, options


class TorchFunctional(Front):
    kinds, ranks, adapts = ("max", "avg", "lp"), (1, 2, 3), True
    dtypes = tuple(dtype for dtype in DTYPES.values() if dtype is not BOOL)

    def axis(self, axis, problem):
        if isinstance(axis, Bins):
            return axis
        kind = problem.reduction.kind
        axis = axis if kind == "max" else replace(axis, dilation=1)
        padding = 0 if kind == "lp" else min(axis.before, axis.span // 2)
        return replace(axis, before=padding, after=padding)

    def reduction(self, problem):
        drawn, floats = problem.reduction, problem.dtype.is_float
        if drawn.kind == "max":
            return Reduction("max")
        if drawn.kind == "lp":  # PyTorch's is a norm only for an even p
            return Reduction("lp") if floats and not _is_adaptive(problem) else None
        overrides = isinstance(drawn.divisor, float) and len(problem.axes) > 1
        divisor = drawn.divisor if overrides else _counting(drawn, "padded").divisor
        divisor = "real" if _is_adaptive(problem) else divisor
        return Reduction("avg", divisor=divisor, truncate=not floats)

    def roundings(self, problem):
        return ["floor"] if problem.reduction.kind == "lp" else ["floor", "ceil_drop"]

    def run(self, trial, ceil):
        x = trial.put(trial.x).requires_grad_(trial.trains)
        name, arguments = self._call(trial, ceil)
        outputs = getattr(poolkit.torch.functional, f"{name}_pool{x.ndim - 2}d")(x, *arguments)
        trial.expect_outputs(outputs)
        if trial.trains:
            y = outputs[0] if trial.has_indices else outputs
            trial.expect_dx(self.arrays.torch.autograd.grad(y, x, trial.put(trial.dy))[0])

    def _call(self, trial, ceil):
        problem, kind = trial.problem, trial.problem.reduction.kind
        if _is_adaptive(problem):
            bins = problem.out_shape[2:]
            if kind == "max":
                return "adaptive_max", (bins, trial.has_indices)
            return "adaptive_avg", (bins,)
        *steps, padding, dilation = _each(problem, "window", "stride", "before", "dilation")
        if kind == "lp":
            return "lp", (2, *steps)
        if kind == "max":
            return "max", (*steps, padding, dilation, ceil, trial.has_indices)
        divisor = problem.reduction.divisor
        override = [] if isinstance(divisor, str) else [int(divisor)]
        return "avg", (*steps, padding, ceil, divisor == "padded", *override)


class Cudnn(Front):
    dtypes = TorchFunctional.dtypes

    def reduction(self, problem):
        drawn = problem.reduction
        if drawn.kind == "max":
            return Reduction("max", drawn.skip_nan, finite=True)
        return _counting(drawn, "padded")

    def roundings(self, problem):
        return ["floor", "floor", "ceil"]

    def mode(self, trial):
        modes, reduction = poolkit.cudnn.PoolingMode, trial.problem.reduction
        if reduction.kind == "max":
            return modes.MAX if trial.chance(0.5) else modes.MAX_DETERMINISTIC
        if reduction.divisor == "real":
            return modes.AVERAGE_COUNT_EXCLUDE_PADDING
        return modes.AVERAGE_COUNT_INCLUDE_PADDING

    def run(self, trial, ceil):
        cudnn, problem = poolkit.cudnn, trial.problem
        by_address = problem.dtype.is_float and trial.chance(0.5)
        blends = problem.dtype.bits >= 32 and trial.chance(0.5)

        def call(method, *arrays, **factors):
            if by_address:
                describe, address = cudnn.TensorDescriptor.from_array, self.arrays.address
                arrays = [describe(array).bind(address(array)) for array in arrays]
            with cudnn.Handle(self.device) as handle:
                method(handle, *arrays, **factors)

        geometry, nan = _each(problem, "window", "before", "stride"), not problem.reduction.skip_nan
        pool = cudnn.PoolingDescriptor(self.mode(trial), int(nan), *geometry)
        x, y = trial.put(trial.x, forwards=by_address), trial.output(trial.dy, forwards=by_address)
        call(pool.forward, x, y)
        trial.expect_y(y)
        if trial.trains:
            old = numpy.ones_like(trial.x)
            dy = trial.put(trial.dy, forwards=by_address)
            dx = trial.put(old, is_output=True, forwards=by_address)
            call(pool.backward, y, dy, x, dx, **{"alpha": 0.5, "beta": 2.0} if blends else {})
            trial.expect("dx", dx, trial.dx() / 2 + 2 * old if blends else trial.dx())


class CupyHelpers(Cudnn):
    dtypes = tuple(dtype for dtype in FLOATS if dtype is not BFLOAT16)

    def reduction(self, problem):
        return replace(super().reduction(problem), skip_nan=problem.reduction.kind == "max")

    def run(self, trial, ceil):
        helpers = importlib.import_module("poolkit.compat.cupy")
        layer = *_each(trial.problem, "window", "stride", "before"), self.mode(trial)
        x = trial.put(trial.x)
        y = trial.output(trial.dy, style="dense", order=range(x.ndim))
        helpers.pooling_forward(x, y, *layer)
        trial.expect_y(y)
        if trial.trains:
            trial.expect_dx(helpers.pooling_backward(x, y, trial.put(trial.dy), *layer))


class Onnx(Front):
    kinds, dtypes, adapts = ("max", "avg", "lp"), (*FLOATS, INT8, UINT8), True

    def axis(self, axis, problem):
        return replace(axis, out=1) if isinstance(axis, Bins) else axis

    def reduction(self, problem):
        drawn, is_global = problem.reduction, _is_adaptive(problem)
        if not problem.dtype.is_float and (is_global or drawn.kind != "max"):
            return None
        if drawn.kind == "avg":
            return _counting(drawn, "real" if is_global else "padded")
        return Reduction(drawn.kind, p=drawn.p) if drawn.p.is_integer() else None

    def roundings(self, problem):
        return ["floor", "ceil_onnx"]

    def run(self, trial, ceil):
        from onnx.helper import make_node

        problem, reduction = trial.problem, trial.problem.reduction
        name = {"max": "MaxPool", "avg": "AveragePool", "lp": "LpPool"}[reduction.kind]
        attributes = {"p": int(reduction.p)} if reduction.kind == "lp" else {}
        if _is_adaptive(problem):
            name = "Global" + name
        else:
            *steps, before, after = _each(
                problem, "window", "stride", "dilation", "before", "after"
            )
            attributes |= zip(("kernel_shape", "strides", "dilations"), steps, strict=True)
            attributes |= {"pads": before + after, "ceil_mode": int(ceil)}
        if reduction.kind == "avg" and reduction.divisor == "padded":
            attributes["count_include_pad"] = 1
        outputs = ["y", "indices"] if trial.has_indices and name == "MaxPool" else ["y"]
        node = make_node(name, ["x"], outputs, **attributes)
        y, *indices = poolkit.onnx.run_node(node, [trial.put(trial.x)], opset=22)
        trial.expect_y(y)
        if indices:
            flat, in_plane = numpy.arange(trial.x.size).reshape(problem.shape), trial.indices()
            firsts = flat.min(axis=problem.dims, keepdims=True)
            trial.expect("indices", *indices, numpy.where(in_plane < 0, -1, firsts + in_plane))


class Chainer(Front):
    def reduction(self, problem):
        if problem.reduction.kind == "max":
            return Reduction("max", skip_nan=self.device != "cpu")
        return _counting(problem.reduction, "window")

    def roundings(self, problem):
        return ["floor", "ceil"] if problem.reduction.kind == "max" else ["floor"]

    def run(self, trial, ceil):
        chainer, problem = importlib.import_module("poolkit.compat.chainer"), trial.problem
        arguments = [trial.put(trial.x), *_each(problem, "window", "stride", "before")]
        if problem.reduction.kind == "max":
            function, options = chainer.max_pooling_nd, (ceil, trial.has_indices)
        else:
            pad_value = None if problem.reduction.divisor == "real" else 0
            function, options = chainer.average_pooling_nd, (pad_value,)
        if trial.trains:
            outputs, backward = chainer.vjp(function, *arguments, *options)
            trial.expect_dx(backward(trial.put(trial.dy)))
        else:
            outputs = function(*arguments, *options)
        trial.expect_outputs(outputs, "window", "int64" if self.device == "cpu" else "int32")


class Caffe(Front):
    ranks = (2,)

    def axis(self, axis, problem):
        return super().axis(replace(axis, before=axis.before % axis.window), problem)

    def reduction(self, problem):
        if problem.reduction.kind == "max":
            return Reduction("max", skip_nan=True, finite=True)
        return Reduction("avg", divisor="padded")

    def roundings(self, problem):
        return ["floor", "ceil_drop" if any(axis.before for axis in problem.axes) else "ceil"]

    def run(self, trial, ceil):
        caffe, problem = importlib.import_module("poolkit.compat.caffe"), trial.problem
        names = itertools.product(("kernel", "stride", "pad"), "hw")
        numbers = itertools.chain(*_each(problem, "window", "stride", "before"))
        layer = caffe.PoolingLayer(
            pool="MAX" if problem.reduction.kind == "max" else "AVE",
            round_mode="CEIL" if ceil else "FLOOR",
            engine="CUDNN" if trial.chance(0.5) else "CAFFE",
            **dict(zip(map("_".join, names), numbers, strict=True)),
        )
        trial.has_indices &= problem.dtype.bits >= 32
        outputs = layer.forward(trial.put(trial.x), return_mask=trial.has_indices)
        trial.expect_outputs(outputs, dtype=problem.dtype.numpy)
        if trial.trains:
            trial.expect_dx(layer.backward(trial.put(trial.dy)))


class Caffe2(Front):
    ranks = (1, 2, 3)

    def axis(self, axis, problem):
        before, after = axis.before % axis.window, axis.after % axis.window
        return replace(axis, dilation=1, before=before, after=after)

    def reduction(self, problem):
        if problem.reduction.kind == "max":
            return Reduction("max", skip_nan=True, all_ties=True)
        return _counting(problem.reduction, "window")

    def run(self, trial, ceil):
        from poolkit.compat.caffe2 import core, workspace

        reduction, net = trial.problem.reduction, core.Net("stress")
        kernels, strides, heads, tails = _each(trial.problem, "window", "stride", "before", "after")
        options = {"kernels": kernels, "strides": strides, "pads": heads + tails}
        if reduction.kind == "max":
            net.MaxPool("x", "y", **options)
        else:
            net.AveragePool("x", "y", count_include_pad=reduction.divisor != "real", **options)
        workspace.ResetWorkspace()
        workspace.FeedBlob("x", trial.put(trial.x))
        if trial.trains:
            workspace.FeedBlob("dy", trial.put(trial.dy))
            net.AddGradientOperators({"y": "dy"})
        workspace.RunNetOnce(net)
        trial.expect_y(workspace.FetchBlob("y"))
        if trial.trains:
            trial.expect_dx(workspace.FetchBlob("x_grad"))


class Forced(Front):
    """Plans that put one schedule first, on layers whose first shape it accepts."""

    families = (None, None, "long", "huge", "blocks")

    def __init__(self, schedule, device):
        super().__init__(f"plan.{schedule}", device, None)
        self._schedule = schedule

    def narrowed(self, problem):
        return problem

    def roundings(self, problem):
        return ["floor", "floor", "ceil", "ceil_drop"]

    def _bench(self, case, layer, shared=False):
        device, bench = device_and_bench("gpu" if self.device == "cuda" else self.device)
        return _steady(bench)(case, forced(device, self._schedule), shared, layer.choices())

    def takes(self, layer):
        case, name = next(layer.cases()), self._schedule
        # The first is quick, but plans jobs that the layer may not choose.
        return (
            name in self._bench(case, layer).schedules()
            and name in self._bench(case, layer).check()
        )

    def check(self, case, layer, shared):
        bench = self._bench(case, layer, shared)
        schedules = bench.check()
        return bench.compared, schedules


@functools.cache
def _steady(bench):
    class Steady(bench):
        """Chooses its jobs once for a layer, and only its layouts for each case."""

        def __init__(self, case, device, shared, choices):
            super().__init__(case, device, shared)
            self._layouts, self.rng, self.compared = random.Random(case.seed), choices, []

        def run(self, job, *inputs, **options):
            self.compared += [s.name for s in job.outputs if not s.name.startswith("winners")]
            jobs, self.rng = self.rng, self._layouts
            outputs = super().run(job, *inputs, **options)
            self.rng = jobs
            return outputs

    return Steady


@functools.cache
def fronts_on(device):
    """By name. The device "emulator" runs the GPU's schedules on the host, and has no arrays."""
    schedules = (cpu if device == "cpu" else gpu).SCHEDULES
    fronts = [Forced(schedule.name, device) for schedule in schedules]
    native, all_dtypes = (Numpy, Numpy) if device == "cpu" else (Cupy, Torch)
    if device != "emulator":
        fronts += [
            Own(native.__name__.lower(), device, native),
            Ordered("ordered", device, native, share=0.3),
            Own("torch", device, Torch),
            Own("jax", device, Jax, share=0.1),
            Fused("fused", device, all_dtypes),
            Fused("fused.jax", device, Jax, share=0.1),
            Masked("masked", device, all_dtypes, share=0.3),
            Masked("masked.torch", device, Torch, share=0.1),
            TorchFunctional("torch.functional", device, Torch),
            Cudnn("cudnn", device, all_dtypes),
            CupyHelpers("compat.cupy", device, native),
            Unpooling("unpool", device, all_dtypes),
            Activations("activations", device, all_dtypes),
            Chainer("chainer", device, native),
            Caffe("caffe", device, native),
            Caffe2("caffe2", device, all_dtypes),
        ]
    if device == "cpu":
        fronts += [Own("dask", device, Dask, share=0.2), Onnx("onnx", device, Numpy)]
    return {front.name: front for front in fronts}
