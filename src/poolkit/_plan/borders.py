"""A pass whose padding holds values. Where it can, the pass reads the repeated elements in place.

Any other border goes to `strips`.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from poolkit._problem.axis import Windows
from poolkit._problem.borders import Border
from poolkit._problem.dtypes import bits_of
from poolkit._problem.problem import Problem
from poolkit._rules.borders import Filled, Folded, MirrorTransposed
from poolkit._rules.max_derivatives import MaxBackward
from poolkit._stencil.access import Access, Pooled, Taps, TransposedTaps
from poolkit._stencil.rule import Rule

from . import strips

if TYPE_CHECKING:
    from .program import Buffers, Program

# Longer windows have schedules of their own, not all of which resolve a border.
_SHORT_WINDOW = 15


def _borders(problem: Problem) -> dict[int, Border | None]:
    return {dim: Border.of(*entry) for dim, entry in strips.bordered_axes(problem).items()}


def _is_short(problem: Problem) -> bool:
    return all(axis.window <= _SHORT_WINDOW for axis in problem.axes)


def _without(problem: Problem, dims: list[int]) -> Problem:
    """The problem with no border along those dimensions."""
    pairs = zip(problem.dims, problem.borders, strict=True)
    modes = tuple(None if dim in dims else mode for dim, mode in pairs)
    return replace(problem, borders=modes if any(modes) else ())


def _enclosed(problem: Problem) -> list[int]:
    return [dim for dim, border in _borders(problem).items() if border and border.enclosed]


def _folded(problem: Problem, rule: Rule) -> list[int]:
    """The dimensions along which the rule's winners are `Folded`, if it has any."""
    kept = problem.reduction.selects and "winners" in [operand.name for operand in rule.operands]
    return (
        _enclosed(problem)
        if kept and _is_short(problem) and all(_borders(problem).values())
        else []
    )


def for_winners(problem: Problem) -> Problem:
    """The problem whose gradient goes to the same winners: if all are folded, it has no border."""
    folded = _is_short(problem) and len(_enclosed(problem)) == len(_borders(problem))
    return replace(problem, borders=()) if folded else problem


def _padded(problem: Problem, dim: int) -> Pooled:
    """The axis as a rule sees it: all of its taps count."""
    rank = problem.dims.index(dim)
    return Pooled.of(problem.padded.axes[rank], rank)


def _suits_staging(problem: Problem) -> bool:
    """Whether small padded blocks of x would hold their windows' taps, and little else."""
    bordered = strips.bordered_axes(problem)
    return problem.volume <= strips.MOST_IN_STRIPS and all(
        axis.regular
        and axis.dilation == 1
        and axis.regular.stride <= axis.window
        and (dim in bordered or (axis.all_real and not axis.simplified().is_global))
        for dim, axis in zip(problem.dims, problem.axes, strict=True)
    )


def _suits_schedules(program: "Program", problem: Problem, rule: Rule) -> bool:
    """Whether the schedules that are best for these windows can resolve a border."""
    if rule.numbering == "plane" or any(operand.role == "update" for operand in rule.operands):
        return False
    if rule.whole_window:
        return not program.device.target.is_gpu and _suits_staging(problem)
    long = [axis for axis in problem.axes if axis.window > _SHORT_WINDOW]
    slides = rule.associative and not rule.counts
    return not long or (slides and all(axis.regular and axis.regular.stride == 1 for axis in long))


def _fills(problem: Problem, rule: Rule) -> bool:
    """Whether the rule can take in all of a window's `cval`s at once, at its end."""
    in_any_order = bool(rule.linear_fields) or (rule.idempotent and not rule.numbering)
    return in_any_order and not problem.counts and set(problem.borders) <= {"constant", None}


def forward(program: "Program", rule: Rule, problem: Problem, buffers: "Buffers") -> None:
    folded, borders = _folded(problem, rule), _borders(problem)
    # Repeats within its own window change no max, and none of them is a folded winner.
    ignores_repeats = rule.idempotent and not (rule.numbering or problem.counts)
    needless = _enclosed(problem) if ignores_repeats else [] if rule.associative else folded
    if needless:
        program.forward(rule, _without(problem, needless), **buffers)
        return
    axes = [Pooled.of(axis, rank) for rank, axis in enumerate(problem.axes)]
    if _fills(problem, rule):
        filled = [axis if mode else None for axis, mode in zip(axes, problem.borders, strict=True)]
        rule = Filled(rule, bits_of(problem.reduction.cval, problem.dtype), tuple(filled))
    elif not (all(borders.values()) and _suits_schedules(program, problem, rule)):
        strips.forward(program, rule, problem, buffers)
        return
    elif folded:
        pairs = zip(problem.dims, problem.borders, strict=True)
        rule = Folded(rule, tuple(axes), tuple(m if dim in folded else None for dim, m in pairs))
    bordered = [
        (dim, (Taps(axes[problem.dims.index(dim)], border=border), _padded(problem, dim)))
        for dim, border in borders.items()
    ]
    program.forward(rule, replace(problem, borders=()), bordered, **buffers)


def _transposed(axis: Windows, mode: str, rank: int, rule: Rule) -> Access | None:
    """The access by which each input also gathers the gradient of its repeats, if there is one."""
    if mode == "constant":
        return backward_access(Pooled.of(axis, rank), rule)
    if axis.stride > 1 or axis.out != axis.size or min(axis.before, axis.after) < 0:
        return None
    if not (border := Border.of(axis, mode)):
        return None
    if mode == "wrap" and not rule.associative:
        return TransposedTaps(Pooled.of(axis, rank), border=border)
    if mode == "wrap":
        return Taps(Pooled.of(replace(axis.mirrored(), after=axis.before), rank), border=border)
    # Centred windows are their own transpose. One step past an end, "nearest" is "reflect".
    alike = {"reflect": True, "nearest": axis.before == 1, "mirror": bool(rule.linear_fields)}
    if rule.associative and axis.before == axis.after and alike[mode]:
        return Taps(Pooled.of(axis, rank), border=border)
    return None


def backward_access(pooled: Pooled, rule: Rule) -> Access:
    """The access by which each input gathers from its windows, if padding repeats no input."""
    windows = pooled.axis.regular
    if windows and windows.stride == 1 and rule.associative:
        # A forward access is open to every schedule.
        return Taps(Pooled.of(windows.mirrored(), pooled.rank))
    return TransposedTaps(pooled)


def backward(program: "Program", rule: Rule, problem: Problem, buffers: "Buffers") -> None:
    # A winner that is folded, wrapped or in the padding may lie before an earlier window's.
    unordered = replace(rule, monotone=False) if isinstance(rule, MaxBackward) else rule
    if folded := _folded(problem, rule):
        program.backward(unordered, _without(problem, folded), **buffers)
        return
    axes, bordered = strips.bordered_axes(problem), {}
    for dim, (axis, mode) in axes.items():
        if access := _transposed(axis, mode, problem.dims.index(dim), rule):
            bordered[dim] = access, _padded(problem, dim)
    if len(bordered) < len(axes) or not _suits_schedules(program, problem, rule):
        strips.backward(program, rule, problem, buffers)
        return
    mirrored = tuple(rank for rank, mode in enumerate(problem.borders) if mode == "mirror")
    rule = MirrorTransposed(rule, mirrored) if mirrored else unordered
    program.backward(rule, replace(problem, borders=()), bordered.items(), **buffers)
