"""The stages through which a CPU takes the gradient of a max of crowded windows."""

import math
from dataclasses import replace
from typing import NamedTuple

from poolkit._ir.convert import float_dtype
from poolkit._ir.values import Type
from poolkit._plan.program import Buffer, Program
from poolkit._problem.axis import Windows
from poolkit._problem.problem import Problem
from poolkit._rules.subwindows import ToSubwindows

# A stage costs twice as much for each tap as the last pass does, so fewer taps are left to that.
_MOST_JOINT_TAPS = 15
_MOST_TAPS = 16
_SUBWINDOWS = 4


class Gradient(NamedTuple):
    """A gradient on its way: `dy` and the `winners` of each output of `problem`."""

    problem: Problem
    dy: Buffer
    winners: Buffer


def has_stages(problem: Problem) -> bool:
    """Whether the windows are crowded, and of the kind that `narrowed` takes."""
    row, axes = problem.reduction.row, [axis.regular for axis in problem.axes]
    return (
        row.monotone
        and row.separable
        and not problem.borders
        and all(axis and axis.stride == 1 for axis in axes)
        # Sub-windows that start in the padding would be most of the work.
        and all(axis.window <= max(axis.size // 2, _MOST_TAPS) for axis in problem.axes)
        and sum(axis.window > 1 for axis in problem.axes) > 1
        and _MOST_JOINT_TAPS < problem.volume < 1 << 31
    )


def narrowed(program: Program, gradient: Gradient, total: Type) -> Gradient:
    """Add the stages after which windows are few and short, and give what is left to do."""
    problem = gradient.problem
    axis, others = problem.axes[0].regular, problem.axes[1:]
    assert axis
    weight = math.prod(other.window for other in others)
    if axis.window > _MOST_TAPS:
        step = axis.window // _SUBWINDOWS
        skipped = (_SUBWINDOWS - 1) * step
        starts = axis.out + skipped * axis.dilation
        stage = Windows(starts, axis.out, _SUBWINDOWS, 1, step * axis.dilation)
        rest = replace(axis, out=starts, window=axis.window - skipped)
        left = replace(problem, axes=(rest, *others))
    elif others and problem.volume > _MOST_JOINT_TAPS:
        step, stage = 1, axis
        left = replace(problem, dims=problem.dims[1:], axes=others)
    else:
        return gradient
    if stage == Windows(stage.size, stage.size, 1):
        return narrowed(program, gradient._replace(problem=left), total)
    dy, winners = gradient.dy, gradient.winners
    rule = ToSubwindows(
        dy.layout.dtype, winners.layout.dtype, total, stage.window, step * weight, left.volume
    )
    sums = program.temporary(left.out_shape, float_dtype(total))
    subwinners = program.temporary(left.out_shape, winners.layout.dtype)
    along = replace(problem, shape=left.out_shape, dims=problem.dims[:1], axes=(stage,))
    program.backward(rule, along, dy=dy, winners=winners, sums=sums, subwinners=subwinners)
    return narrowed(program, Gradient(left, sums, subwinners), total)
