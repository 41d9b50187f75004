"""The passes of a pool with a prologue: the plain pool's, on buffers that wrap their rules."""

import functools
import math
from dataclasses import replace

from poolkit._ir.convert import arithmetic, float_dtype
from poolkit._ir.values import F32, F64, Type
from poolkit._problem.activations import Activation
from poolkit._problem.dtypes import DType
from poolkit._problem.jobs import Backward, Blend, Forward, Select
from poolkit._problem.layout import innermost
from poolkit._problem.problem import Problem
from poolkit._problem.prologue import FusedBackward, FusedForward
from poolkit._rules.batch_norm import (
    PREFIX,
    Followed,
    NormCoefficients,
    NormGradients,
    OfStatistics,
)
from poolkit._rules.elementwise import Copy
from poolkit._rules.moments import Moments
from poolkit._rules.prologue import Chained, Clipped, OperandGradients, Transform, Transformed
from poolkit._rules.sums import Sum
from poolkit._stencil.rule import Output

from .lowering import in_order, lower
from .program import Buffer, Buffers, Fusion, Program

# With more windows over an element, a gradient has schedules of its own, which take no wrapper.
_MOST_CHAINED_OVERLAP = 9

# Each tile that reads an element transforms it anew. On Zen 5, an exponential is cheaper in a pass
# of its own once more windows than this share an element.
_MOST_SMOOTH_OVERLAP = 8


@lower.register
def _forward(job: FusedForward, program: Program, buffers: Buffers) -> None:
    problem, prologue, x = job.problem, job.prologue, buffers["x"]
    operands = _operands(job, program, buffers)

    def pool(plain: Forward, activation: Activation | None, y: Buffer) -> None:
        smooth = activation is not None and not activation.clips
        apart = smooth and _overlap(problem) > _MOST_SMOOTH_OVERLAP
        pooled = _pooled_elements(problem, program, x, activation, operands, apart)
        lower(plain, program, buffers | {"x": pooled, "y": y})

    if not prologue.clips_results(problem):
        pool(Forward(problem, job.indices, job.train), prologue.activation, buffers["y"])
        return
    if job.indices:  # among clipped elements, an index names the first
        pool(Forward(problem, job.indices), prologue.activation, buffers["y"])
    if job.train or not job.indices:
        assert prologue.activation
        clip = functools.partial(Clipped, dtype=problem.dtype, activation=prologue.activation)
        pool(
            Forward(problem, train=job.train), None, buffers["y"]._replace(fusion=Fusion(clip, {}))
        )


def _overlap(problem: Problem) -> int:
    """About how many windows share an element."""
    return math.prod(axis.overlap for axis in problem.axes)


@lower.register
def _backward(job: FusedBackward, program: Program, buffers: Buffers) -> None:
    problem, dx, x = job.problem, buffers["dx"], buffers.get("x")
    # Where only the last pass needs a norm's joint scale, the sums give it.
    late = (
        job.prologue.norm and job.needs_sums and not (job.activation or problem.residual == "input")
    )
    operands = {"scale": _joint(job, program)} if late else _operands(job, program, buffers)
    buffers = buffers | {"dy": in_order(program, buffers["dy"])}
    plain = {spec.name: buffers[spec.name] for spec in Backward(problem).inputs}
    if "x" in plain:
        plain["x"] = _pooled_elements(problem, program, plain["x"], job.activation, operands)
    if job.prologue.mask:
        plain["where"] = buffers["where"]
    transform = _transform(problem.dtype, job.activation, operands)
    chain = operands | ({"input": x} if x else {})

    def chained(name: str) -> Buffer:
        moments = job.prologue.needs_moments
        wrap = functools.partial(Chained, name=name, transform=transform, moments=moments)
        return dx._replace(fusion=Fusion(wrap, chain))

    def add_sums(**sources: Buffer) -> None:
        results = {"joint_scale": operands["scale"]} if late else {}
        chain.update(_add_sums(job, program, buffers, transform, operands | sources, results))

    sums_left = job.needs_sums
    if sums_left and _has_few_winners(job):
        won = {}
        if x:
            won["x"] = program.temporary(problem.out_shape, problem.dtype)
            lower(Select(problem), program, buffers | {"y": won["x"]})
        add_sums(gradient=buffers["dy"], winners=buffers["winners0"], **won)
        sums_left = False
    changes = bool(transform.activation or transform.scale)
    crowded = _overlap(problem) > _MOST_CHAINED_OVERLAP or problem.borders
    if changes and not (sums_left or crowded):
        lower(Backward(problem), program, plain | {"dx": chained("dx")})
        return
    # The gradient of the pooled elements waits in dx, so it needs no memory of its own.
    lower(Backward(problem), program, plain | {"dx": dx})
    if sums_left:
        add_sums(gradient=dx, **({"x": x} if x else {}))
    if changes:
        program.map(Copy(problem.dtype), problem.shape, x=dx, y=chained("y"))


def _total(dtype: DType) -> Type:
    """The type of a sum over a whole batch. Its parts are short enough for 16-bit elements."""
    return F32 if dtype.bits == 16 else F64


def _has_few_winners(job: FusedBackward) -> bool:
    """Whether one array names all the elements that have a gradient, and they are the fewer."""
    problem = job.problem
    few = 2 * math.prod(problem.out_shape) <= math.prod(problem.shape)
    plain = not problem.borders  # or cval may win
    return few and plain and problem.residual == "winners" and len(problem.axis_groups()) == 1


def _operands(job: FusedForward | FusedBackward, program: Program, buffers: Buffers) -> Buffers:
    """The "scale" and "shift" that x gets, if any, laid out so that vectors can load them."""
    prologue, problem = job.prologue, job.problem
    if not prologue.norm:
        return {name: _contiguous(program, buffers[name]) for name, _, _ in prologue.operands}
    scale, shift = _joint(job, program), _joint(job, program)
    results = {"joint_scale": scale, "joint_shift": shift}
    if isinstance(job, FusedForward) and prologue.needs_moments:
        written = *prologue.statistics(problem.dtype), *prologue.norm.updated
        results |= {spec.name: buffers[spec.name] for spec in written}
        after, used = _of_statistics(NormCoefficients, job, buffers, results)
        rule = Followed(Moments(problem.dtype, _total(problem.dtype)), after)
        program.reduce(rule, problem.shape, prologue.norm.shape, x=buffers["x"], **used)
    else:
        after, used = _of_statistics(NormCoefficients, job, buffers, results)
        program.map(after, prologue.norm.shape, **used)
    return {"scale": scale, "shift": shift}


def _joint(job: FusedForward | FusedBackward, program: Program) -> Buffer:
    """Room for a number for each channel of a norm, in the type that x is transformed in."""
    assert job.prologue.norm
    return program.temporary(job.prologue.norm.shape, float_dtype(arithmetic(job.problem.dtype)))


def _of_statistics(
    kind: type[OfStatistics], job: FusedForward | FusedBackward, buffers: Buffers, results: Buffers
) -> tuple[OfStatistics, Buffers]:
    """A rule that gives `results` from a norm's other arrays, and its buffers."""
    prologue, norm = job.prologue, job.prologue.norm
    assert norm
    specs = *prologue.statistics(job.problem.dtype), *prologue.operands
    inputs = tuple((PREFIX + name, dtype) for name, _, dtype in specs if name not in results)
    blends = {spec.name: Blend.ADD for spec in norm.updated}
    outputs = tuple(
        Output(PREFIX + name, buffer.layout.dtype, blends.get(name, Blend.PLAIN))
        for name, buffer in results.items()
    )
    count = math.prod(job.problem.shape) / math.prod(norm.shape)
    rule = kind(norm.eps, count, prologue.needs_moments, inputs, outputs)
    return rule, {PREFIX + name: buffer for name, buffer in (buffers | results).items()}


def _contiguous(program: Program, operand: Buffer) -> Buffer:
    shape, strides, dtype = operand.layout
    inner = innermost(shape, program.order)
    if inner is None or strides[inner] in (0, dtype.size):
        return operand
    copy = program.temporary(shape, dtype)
    program.map(Copy(dtype), shape, x=operand, y=copy)
    return copy


def _transform(dtype: DType, activation: Activation | None, operands: Buffers) -> Transform:
    dtypes = {name: operand.layout.dtype for name, operand in operands.items()}
    return Transform(dtype, activation, **dtypes)


def _transformed(x: Buffer, activation: Activation | None, operands: Buffers) -> Buffer:
    if not (activation or operands):
        return x
    transform = _transform(x.layout.dtype, activation, operands)
    return x._replace(fusion=Fusion(functools.partial(Transformed, transform=transform), operands))


def _pooled_elements(
    problem: Problem,
    program: Program,
    x: Buffer,
    activation: Activation | None,
    operands: Buffers,
    apart: bool = False,
) -> Buffer:
    """x as it is pooled. That is stored if it is to be `apart`, or if no wrapper could serve."""
    pooled = _transformed(x, activation, operands)
    apart = apart or "constant" in problem.borders or problem.reduction.row.whole_window
    if not (pooled.fusion and apart):
        return pooled
    stored = program.temporary(problem.shape, problem.dtype)
    program.map(Copy(problem.dtype), problem.shape, x=pooled, y=stored)
    return stored


def _add_sums(
    job: FusedBackward,
    program: Program,
    buffers: Buffers,
    transform: Transform,
    read: Buffers,
    results: Buffers,
) -> Buffers:
    """Add the passes of the operands' gradients, and give what `Chained` needs of a norm's.

    A norm's passes also write any `results`.
    """
    norm, total = job.prologue.norm, _total(transform.dtype)
    wanted = {spec.name: buffers[spec.name] for spec in job.outputs[1:]}
    winners = read["winners"].layout.dtype if "winners" in read else None
    rule = OperandGradients(transform, total, (), job.needs_products, winners)
    sources = read["gradient"].layout.shape
    if norm:
        names = ("slope", "intercept") if job.prologue.needs_moments else ()
        line = {name: _joint(job, program) for name in names}
        after, used = _of_statistics(NormGradients, job, buffers, wanted | line | results)
        program.reduce(Followed(rule, after), sources, norm.shape, **read, **used)
        return line
    shapes = [spec.shape for spec in job.prologue.operands]
    shape, sums = tuple(map(max, zip(*shapes, strict=True))), wanted
    if len(set(shapes)) > 1:
        sums = {name: program.temporary(shape, float_dtype(total)) for name in wanted}
    outputs = tuple(Output(name, buffer.layout.dtype) for name, buffer in sums.items())
    program.reduce(replace(rule, outputs=outputs), sources, shape, **read, **sums)
    if sums is not wanted:  # each operand lacks dimensions that the other has
        for name, result in wanted.items():
            rest = Sum(float_dtype(total), F64, Output("y", result.layout.dtype))
            program.reduce(rest, shape, result.layout.shape, x=sums[name], y=result)
    return {}
