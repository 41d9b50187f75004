"""A job as the text of a call's attribute, which exported programs store.

The text is a JSON object with a "version" and a "job". A pooling is spelled with the arguments of
`Pool`, so it keeps its meaning as they do, and `Pool` checks it. A release may add fields that
have defaults, and must go on reading all that earlier releases wrote.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from poolkit import _options
from poolkit._pool import Pool
from poolkit._problem import arguments
from poolkit._problem.axis import padded_windows
from poolkit._problem.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, DType
from poolkit._problem.jobs import Backward, Forward, Indices, Job, Select, Spec
from poolkit._problem.problem import Problem
from poolkit._problem.prologue import ACTIVATIONS, FusedBackward, FusedForward, Prologue
from poolkit._problem.unpool import Unpool, UnpoolBackward

VERSION = 1


def describe(job: Job) -> str:
    text = json.dumps({"version": VERSION, **_fields(job)}, separators=(",", ":"))
    if parse(text) != job:
        raise NotImplementedError(f"{job} has an option that a JAX program cannot hold")
    return text


def _fields(job: Job) -> dict[str, Any]:
    match job:
        case FusedForward(problem, indices, train):
            plain = _fields(Forward(problem, indices, train))
            return plain | {"job": "fused_forward", **_of_prologue(job.prologue)}
        case FusedBackward(problem):
            fused = {"job": "fused_backward", "of_operands": job.of_operands}
            return _fields(Backward(problem)) | fused | _of_prologue(job.prologue)
        case Forward(problem, indices, train):
            index_dtype = indices.dtype.name if indices else None
            return {
                "job": "forward",
                **_of_problem(problem),
                "indices": index_dtype,
                "train": train,
            }
        case Backward(problem):
            return {"job": "backward", **_of_problem(problem)}
        case Select(problem):
            return {"job": "select", **_of_problem(problem)}
        case Unpool(shape, dims, sizes, dtype, index):
            arrays = {"shape": shape, "dtype": dtype.name, "indices": index.name}
            return {"job": "unpool", **arrays, "axes": dims, "output_size": sizes}
        case UnpoolBackward(unpool):
            return _fields(unpool) | {"job": "unpool_backward"}
    raise NotImplementedError(f"a JAX program cannot hold {job}")


def _of_problem(problem: Problem) -> dict[str, Any]:
    reduction = problem.reduction
    named = "dtype" in reduction.row.options and problem.result is not BOOL
    options: dict[str, Any] = {
        "nan": "skip" if reduction.skip_nan else "propagate",
        "count_include_pad": reduction.divisor == "padded",
        "divisor": None if isinstance(reduction.divisor, str) else reduction.divisor,
        "dtype": problem.result.name if named else None,
        "p": reduction.p,
        "border": problem.borders or None,
        **{name: getattr(reduction, name) for name in _options.OF_REDUCTION},
    }
    if windows := [axis.regular for axis in problem.axes if axis.regular]:
        steps = [(w.size, w.window, w.stride, w.dilation, w.before, w.after) for w in windows]
        options["window"] = [axis.window for axis in windows]
        options["stride"] = [axis.stride for axis in windows]
        options["dilation"] = [axis.dilation for axis in windows]
        options["padding"] = [(axis.before, axis.after) for axis in windows]
        options["ceil_mode"] = windows != [padded_windows(*step) for step in steps]
    else:
        options["output_size"] = [axis.out for axis in problem.axes]
    return {
        "shape": problem.shape,
        "dtype": problem.dtype.name,
        "result": problem.result.name,
        "pool": Pool(reduction.kind, axes=problem.dims, **options)._given(),
    }


def _of_prologue(prologue: Prologue) -> dict[str, Any]:
    operands = {
        name: {"shape": shape, "dtype": dtype.name} for name, shape, dtype in prologue.arrays
    }
    return {"activation": prologue.activation_name, **operands}


def parse(text: str | bytes) -> Job:
    """The job, which is one that poolkit's public functions could have made, or a ValueError."""
    try:
        fields = {**json.loads(text)}
        version = arguments.integer(fields.pop("version", None), "version")
        if version > VERSION:
            raise ValueError(f"version is {version}, which needs a later release of poolkit")
        return _READERS[arguments.choice(fields.pop("job", None), "job", [*_READERS])](**fields)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the program's description of a job is not valid: {error}") from None


def _dtype(value: Any, name: str, *choices: str) -> DType:
    return DTYPES[arguments.choice(value, name, choices or [*DTYPES])]


def _problem(gradient: bool, /, shape: Any, dtype: Any, result: Any, pool: Any) -> Problem:
    problem = Pool(**pool)._forward(_options.shape(shape), _dtype(dtype, "dtype"), gradient).problem
    results = [problem.result.name]
    if problem.result is FLOAT64 and not problem.dtype.is_float:
        results.append(FLOAT32.name)  # without `jax_enable_x64`
    return replace(problem, result=_dtype(result, "result", *results))


def _forward(indices: Any, train: Any, **fields: Any) -> Forward:
    train = arguments.flag(train, "train")
    problem = _problem(train, **fields)
    if indices is None:
        return Forward(problem, None, train)
    if "return_indices" not in problem.reduction.row.options:
        raise ValueError(f"indices is {indices!r}, but {problem.reduction.kind} pooling has none")
    return Forward(problem, Indices(dtype=_dtype(indices, "indices", "int32", "int64")), train)


def _fused_forward(
    activation: Any, scale: Any = None, shift: Any = None, where: Any = None, **fields: Any
) -> FusedForward:
    def spec(name: str, /, shape: Any, dtype: Any) -> Spec:
        return Spec(name, _options.shape(shape), _dtype(dtype, "dtype"))

    plain, given = _forward(**fields), {"scale": scale, "shift": shift, "where": where}
    operands = [spec(name, **each) for name, each in given.items() if each is not None]
    if activation is not None:
        activation = arguments.choice(activation, "activation", [*ACTIVATIONS])
    return FusedForward.of(plain, Prologue.of(activation, operands, plain.problem))


def _fused_backward(of_operands: Any, **fields: Any) -> FusedBackward:
    forward = _fused_forward(indices=None, train=True, **fields)
    return forward.gradient(arguments.flag(of_operands, "of_operands"))


def _select(**fields: Any) -> Select:
    problem = _problem(True, **fields)
    if problem.residual != "winners":
        raise ValueError(f"job is 'select', but {problem.reduction.kind} pooling keeps no winners")
    return Select(problem)


def _unpool(shape: Any, dtype: Any, indices: Any, axes: Any, output_size: Any) -> Unpool:
    shape, axes = _options.shape(shape), _options.axes(axes, "axes")
    sizes = arguments.per_axis(_options.sizes(output_size, "output_size"), len(axes), "output_size")
    dims = arguments.pooled_dims(axes, sizes, "output_size", shape)
    if list(dims) != sorted(dims):
        raise ValueError(f"axes is {axes}, but must ascend")
    job = Unpool(shape, dims, sizes, _dtype(dtype, "dtype"), _dtype(indices, "indices"))
    job.check()
    return job


_READERS: dict[str, Callable[..., Job]] = {
    "forward": _forward,
    "backward": lambda **fields: Backward(_problem(True, **fields)),
    "select": _select,
    "fused_forward": _fused_forward,
    "fused_backward": _fused_backward,
    "unpool": _unpool,
    "unpool_backward": lambda **fields: UnpoolBackward(_unpool(**fields)),
}
