"""Masks, `min_count` and `empty`: buffers that wrap whichever rules a reduction brings."""

import math

from poolkit._ir.values import I32, I64
from poolkit._problem.dtypes import bits_of
from poolkit._problem.problem import Problem
from poolkit._rules.counted import Counted, Masked
from poolkit._stencil.rule import Rule, source

from .program import Buffers


def empty_bits(problem: Problem) -> int:
    """The result of a window that has too few elements, if there is a least count."""
    reduction = problem.reduction
    empty = math.nan if reduction.empty is None else reduction.empty
    return bits_of(empty, problem.result) if reduction.least_count else 0


def counted(problem: Problem, rule: Rule) -> Rule:
    """The rule of a forward pass, which leaves out what the problem does."""
    reduction = problem.reduction
    return Counted(
        rule,
        reduction.masked,
        problem.dtype if problem.skips_nan else None,
        I32 if problem.volume < 1 << 31 else I64,
        reduction.least_count,
        empty_bits(problem),
    )


def with_counting(problem: Problem, buffers: Buffers) -> Buffers:
    """The buffers, with "x" counted wherever windows read it, and no gradient under the mask."""
    if not problem.counts:
        return buffers

    def wrap(rule: Rule) -> Rule:
        return counted(problem, rule) if source("x", problem.dtype) in rule.operands else rule

    mask = {"where": buffers["where"].broadcast(problem.shape)} if problem.reduction.masked else {}
    buffers = buffers | mask
    if "x" in buffers and not problem.reduction.row.whole_window:  # such rules count for themselves
        buffers["x"] = buffers["x"].fused(wrap, mask)
    if mask and "dx" in buffers and problem.residual != "winners":
        buffers["dx"] = buffers["dx"].fused(Masked, mask)
    return buffers
