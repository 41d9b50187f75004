"""The passes of a pool with a prologue: the plain pool's, on buffers that wrap their rules."""

import functools
import math
from dataclasses import replace

from poolkit._ir.convert import arithmetic, float_dtype, storage
from poolkit._ir.values import F32, F64, Type
from poolkit._problem.activations import Activation
from poolkit._problem.axis import Axis
from poolkit._problem.dtypes import FLOAT32, DType
from poolkit._problem.jobs import Backward, Blend, Forward, Select
from poolkit._problem.layout import innermost
from poolkit._problem.problem import Problem
from poolkit._problem.prologue import FusedBackward, FusedForward, has_few_winners
from poolkit._rules.batch_norm import (
    JOINT_GRADIENTS,
    PREFIX,
    Followed,
    NormCoefficients,
    NormGradients,
    OfStatistics,
)
from poolkit._rules.elementwise import Copy
from poolkit._rules.moments import Moments
from poolkit._rules.prologue import (
    Chained,
    Clipped,
    KeepsWon,
    OperandGradients,
    RoundedLast,
    Transform,
    Transformed,
)
from poolkit._rules.recount import ARRAYS, Recount
from poolkit._rules.sums import Sum
from poolkit._stencil.access import Pooled, TransposedTaps
from poolkit._stencil.parameters import Static
from poolkit._stencil.rule import Output
from poolkit._stencil.stencil import Dim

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

    if _rounds_results(job, program, operands):
        wide = replace(problem, dtype=FLOAT32, result=FLOAT32)
        transform = _transform(problem.dtype, prologue.activation, operands)
        clips = prologue.clips_results(problem)
        wrap = functools.partial(RoundedLast, transform=transform, activates_last=clips)
        lower(Forward(wide), program, buffers | {"x": x._replace(fusion=Fusion(wrap, operands))})
        return
    if not prologue.clips_results(problem):
        pool(Forward(problem, job.indices, job.train), prologue.activation, buffers["y"])
        return
    if job.indices:  # among clipped elements, an index names the first
        pool(Forward(problem, job.indices), prologue.activation, buffers["y"])
    if job.train or not job.indices:
        assert prologue.activation
        clip = functools.partial(Clipped, dtype=problem.dtype, activation=prologue.activation)
        y = buffers["y"]
        if "won" in buffers:
            # A GPU selects whole registers, and a CPU has more lanes of narrower elements.
            carried = (arithmetic if program.device.target.is_gpu else storage)(problem.dtype)
            keep = functools.partial(KeepsWon, dtype=problem.dtype, carried=carried)
            y = y._replace(fusion=Fusion(keep, {"won": buffers["won"]}))
        pool(Forward(problem, train=job.train), None, y.fused(clip, {}))


def _rounds_results(job: FusedForward, program: Program, operands: Buffers) -> bool:
    """Whether a max or min compares unrounded floats, which gives the same values but other ties.

    A CPU takes longer to round an element to 16 bits than to do all the rest.
    """
    problem, activation = job.problem, job.prologue.activation
    selects = problem.reduction.kind in ("max", "min") and not (job.train or job.indices)
    plain = not (problem.counts or problem.borders or problem.reduction.finite)
    computes = bool(operands or (activation and not activation.clips))
    halves = problem.dtype.bits == 16 and not program.device.target.is_gpu
    return selects and plain and computes and halves and _overlap(problem) <= _MOST_SMOOTH_OVERLAP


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
    if sums_left and has_few_winners(problem):
        won = {"x": buffers["won"]} if "won" in buffers else {}
        if x and not won:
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
    kind: type[OfStatistics],
    job: FusedForward | FusedBackward,
    buffers: Buffers,
    results: Buffers,
    **totals: Buffer,
) -> tuple[OfStatistics, Buffers]:
    """A rule that gives `results` from a norm's other arrays and any `totals`, and its buffers."""
    prologue, norm = job.prologue, job.prologue.norm
    assert norm
    specs = *prologue.statistics(job.problem.dtype), *prologue.operands
    read = {spec.name: buffers[spec.name] for spec in specs if spec.name not in results} | totals
    inputs = tuple((PREFIX + name, buffer.layout.dtype) for name, buffer in read.items())
    blends = {spec.name: Blend.ADD for spec in norm.updated}
    outputs = tuple(
        Output(PREFIX + name, buffer.layout.dtype, blends.get(name, Blend.PLAIN))
        for name, buffer in results.items()
    )
    count = math.prod(job.problem.shape) / math.prod(norm.shape)
    rule = kind(norm.eps, count, prologue.needs_moments, inputs, outputs)
    return rule, {PREFIX + name: buffer for name, buffer in (read | results).items()}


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
    sources, moments = read["gradient"].layout.shape, job.prologue.needs_moments
    # With x's own statistics, an infinite element makes every gradient NaN anyway.
    disjoint = all(axis.disjoint for axis in job.problem.axes)
    recounts = bool(winners) and rule.reads_x and not (disjoint or moments)

    def add(sums: Buffers, shape: tuple[int, ...]) -> None:
        outputs = tuple(Output(name, buffer.layout.dtype) for name, buffer in sums.items())
        writing = replace(rule, outputs=outputs)
        program.reduce(writing, sources, shape, **read, **sums)
        if recounts:
            _recount(job.problem, program, writing, shape, read | sums | {"x": buffers["x"]})

    if norm:
        line = {name: _joint(job, program) for name in ("slope", "intercept") if moments}
        results, totals = wanted | line | results, {}
        if recounts:
            names = [*JOINT_GRADIENTS][: len(rule.state)]
            sums = {name: program.temporary(norm.shape, float_dtype(total)) for name in names}
            add(sums, norm.shape)
            totals = {JOINT_GRADIENTS[name]: buffer for name, buffer in sums.items()}
        after, used = _of_statistics(NormGradients, job, buffers, results, **totals)
        if recounts:
            program.map(after, norm.shape, **used)
        else:
            program.reduce(Followed(rule, after), sources, norm.shape, **read, **used)
        return line
    shapes = [spec.shape for spec in job.prologue.operands]
    shape = tuple(map(max, zip(*shapes, strict=True)))
    if len(set(shapes)) == 1:
        add(wanted, shape)
        return {}
    # Each operand lacks dimensions that the other has.
    sums = {name: program.temporary(shape, float_dtype(total)) for name in wanted}
    add(sums, shape)
    for name, result in wanted.items():
        rest = Sum(float_dtype(total), F64, Output("y", result.layout.dtype))
        program.reduce(rest, shape, result.layout.shape, x=sums[name], y=result)
    return {}


def _for_recount(axis: Axis) -> Axis:
    """How a dilated window's outputs are found depends on its stride, so that is compiled in."""
    windows = axis.simplified().regular
    if windows and windows.dilation > 1:
        return replace(windows, stride=Static(windows.stride))
    return axis.simplified()


def _recount(
    problem: Problem,
    program: Program,
    sums: OperandGradients,
    shape: tuple[int, ...],
    buffers: Buffers,
) -> None:
    """Add the pass that repairs sums of that shape, which were taken over the outputs."""
    axes = enumerate(zip(problem.dims, problem.axes, strict=True))
    pooled = {dim: Pooled.of(_for_recount(axis), rank) for rank, (dim, axis) in axes}
    dims = tuple(
        Dim(
            problem.out_shape[dim],
            problem.shape[dim],
            tuple(buffers[name].layout.strides[dim] for name in ARRAYS),
            TransposedTaps(pooled[dim]) if dim in pooled else None,
        )
        for dim in program.order
        if dim in pooled or shape[dim] < problem.shape[dim]
    )
    program.map(Recount(sums, dims), shape, **buffers)
