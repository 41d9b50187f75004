"""A border that no pass can resolve: the plain pass, and then each edge strip from a padded copy.

A strip is a small problem with no border, so any rule and any schedule serves it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from poolkit._gpu.kernel import Chip
from poolkit._ir.convert import arithmetic
from poolkit._ir.values import F64
from poolkit._problem.axis import Windows
from poolkit._problem.borders import Extension, Part, Run, interior, part, runs
from poolkit._problem.dtypes import bits_of
from poolkit._problem.layout import Layout, innermost
from poolkit._problem.problem import Problem
from poolkit._rules.borders import AddBack, Ahead, Extend, Shift, StripIndices, Zeros
from poolkit._stencil.access import Access, Pooled, RepeatedTaps, Repeats, Taps
from poolkit._stencil.parameters import Static
from poolkit._stencil.rule import Rule

if TYPE_CHECKING:
    from .program import Buffer, Buffers, Program

# A float32 sum of more repeats of one element than this could be off by over 1e-6.
_LONG_PADDING = 128

# In elements of a row, and then in rows. Measured on Zen 5.
_WIDE, _SHORT_ROW = 16, 256
_ROWS_AHEAD = 12

# Narrow strips fill few lanes. For a quantile of more taps, a padded copy of all of x costs less.
MOST_IN_STRIPS = 64
# On a GPU, padding an element takes as long as moving so many bytes.
_PADDING_COST = 8


class _Strip(NamedTuple):
    """A box of the outputs of `whole`, which has these `parts` of the axes with a border."""

    whole: Problem
    parts: dict[int, Part]

    @property
    def problem(self) -> Problem:
        shape, axes = (
            list(self.whole.shape),
            dict(zip(self.whole.dims, self.whole.axes, strict=True)),
        )
        for dim, each in self.parts.items():
            shape[dim], axes[dim] = each.windows.size, each.windows
        return replace(self.whole, shape=tuple(shape), axes=tuple(axes.values()), borders=())

    def outputs(self, buffer: "Buffer") -> "Buffer":
        """The strip's part of an array that has an element for each output."""
        return buffer.cropped({dim: each.outputs for dim, each in self.parts.items()})

    def inputs(self, program: "Program", name: str, buffer: "Buffer") -> "Buffer":
        """The strip's padded copy of an array that has an element for each input."""
        accesses: dict[int, Access] = {}
        inner, pieces = innermost(self.whole.shape, program.order), None
        for rank, (dim, each) in enumerate(sorted(self.parts.items())):
            size, positions = self.whole.shape[dim], each.positions
            if each.mode is None:
                buffer = buffer.cropped({dim: positions})
            elif each.mode == "constant":
                # Counted from the first element read, the padding is the same for every size.
                first = min(max(positions.start, 0), size - 1)
                buffer = buffer.cropped({dim: range(first, size)})
                moved = range(positions.start - first, positions.stop - first)
                accesses[dim] = Taps(Pooled.of(_shifted(size - first, moved), rank))
            elif dim == inner and _copies_runs(program, positions, size):
                pieces = dim, positions, runs(each.mode, positions, size)
            else:
                each_one = Pooled.of(Windows(len(positions), len(positions), 1), rank)
                extension = Extension.of(each.mode, size, positions)
                accesses[dim] = RepeatedTaps(each_one, extension=extension, stride=Static(1))
        if not (accesses or pieces):
            return buffer
        dtype, fills = buffer.layout.dtype, {"x": self.whole.reduction.cval, "where": 1}
        copy = program.temporary(self.problem.shape, dtype)
        for source, target in _run_by_run(buffer, copy, *pieces) if pieces else [(buffer, copy)]:
            rule = Extend(
                dtype.bits, bits_of(fills.get(name, 0), dtype), _ahead(program, source, copy)
            )
            shapes = source.layout.shape, target.layout.shape
            program.along(rule, *shapes, accesses, x=source, y=target)
        return copy

    def add_back(self, program: "Program", gradient: "Buffer", dx: "Buffer") -> None:
        """Add the `gradient` of each position to that of the element that it repeats."""
        regions: list[dict[int, range]] = [{}]
        for dim, each in self.parts.items():
            runs = each.elements(self.whole.shape[dim])
            regions = [region | {dim: run} for region in regions for run in runs]
        dtype = dx.layout.dtype
        for region in regions:
            accesses: dict[int, Access] = {}
            repeats = 1
            for rank, (dim, each) in enumerate(sorted(self.parts.items())):
                size, run, positions = self.whole.shape[dim], region[dim], each.positions
                if each.mode == "constant":
                    start = run.start - positions.start
                    gradient_part = _shifted(len(positions), range(start, start + len(run)))
                    accesses[dim] = Taps(Pooled.of(gradient_part, rank))
                elif each.mode:
                    accesses[dim] = Repeats(
                        _pooled(Extension.of(each.mode, size, positions, run), rank)
                    )
                    repeats *= len(positions) - len(run) + 1
            target, total = (
                dx.cropped(region),
                F64 if repeats > _LONG_PADDING else arithmetic(dtype),
            )
            rule = AddBack(dtype, total, _ahead(program, target, gradient))
            shapes = gradient.layout.shape, target.layout.shape
            program.along(rule, *shapes, accesses, strip=gradient, dx=target)

    def correct_indices(self, program: "Program", indices: "Buffer") -> None:
        axes: list[Extension | Shift] = []
        for dim in self.whole.dims:
            size, each = self.whole.shape[dim], self.parts.get(dim)
            positions = each.positions if each else range(size)
            if each and each.mode and each.mode != "constant":
                axes.append(Extension.of(each.mode, size, positions))
            else:
                axes.append(Shift(size, len(positions), positions.start))
        shape, _, dtype = indices.layout
        program.map(StripIndices(dtype, tuple(axes)), shape, indices=indices)


def _copies_runs(program: "Program", positions: range, size: int) -> bool:
    """Whether a row is copied in a few passes, with no arithmetic on positions and some vectors."""
    return not program.device.target.is_gpu and _WIDE <= len(positions) <= 3 * size


def _run_by_run(
    source: "Buffer", copy: "Buffer", dim: int, positions: range, pieces: Iterator[Run]
) -> Iterator[tuple["Buffer", "Buffer"]]:
    """For each run along `dim`, a view of the source and the part of the copy that it fills."""
    for elements, first, length, turned in pieces:
        start = source.cropped({dim: elements[-1:] if turned else elements[:1]})
        shape, strides = list(start.layout.shape), list(start.layout.strides)
        shape[dim] = length
        strides[dim] *= 0 if len(elements) < length else -1 if turned else 1
        view = start._replace(layout=Layout(tuple(shape), tuple(strides), start.layout.dtype))
        at = first - positions.start
        yield view, copy.cropped({dim: range(at, at + length)})


def _ahead(program: "Program", whole: "Buffer", strip: "Buffer") -> Ahead | None:
    """Some rows on in the `whole` array, if the `strip` has short ones."""
    dims = [dim for dim in program.order if strip.layout.shape[dim] > 1]
    if program.device.target.is_gpu or len(dims) < 2 or strip.layout.shape[dims[-1]] > _SHORT_ROW:
        return None
    return Ahead(_ROWS_AHEAD * whole.layout.strides[dims[-2]])


def _shifted(size: int, positions: range) -> Windows:
    return Windows(size, len(positions), 1, before=-positions.start)


def _pooled(extension: Extension, rank: int) -> Pooled:
    return Pooled.of(extension, rank)  # type: ignore[arg-type]


def bordered_axes(problem: Problem) -> dict[int, tuple[Windows, str]]:
    """The windows and the mode of each dimension that has a border."""
    entries = zip(problem.dims, problem.axes, problem.borders, strict=False)
    return {dim: (axis.regular, mode) for dim, axis, mode in entries if mode and axis.regular}


def _interiors(problem: Problem, program: "Program", rule: Rule) -> dict[int, range]:
    """The outputs that the plain pass gives along each dimension that has a border.

    There are none if padding the whole axis would copy no more than its two strips do, for a long
    quantile, or if a GPU would pad all of x sooner than it launched the passes of each strip.
    """
    chip, elements = program.device.hardware, math.prod(problem.padded.shape)
    small = isinstance(chip, Chip) and elements * _PADDING_COST < chip.small_traffic
    long = rule.whole_window and problem.volume > MOST_IN_STRIPS
    interiors = {}
    for dim, (axis, _) in bordered_axes(problem).items():
        inside = interior(axis)
        short = (
            inside.start > 0
            and inside.stop < axis.out
            and (len(inside) + 1) * axis.stride <= axis.span
        )
        interiors[dim] = range(0) if small or long or short else inside
    return interiors


def _strips(problem: Problem, program: "Program", interiors: dict[int, range]) -> Iterator[_Strip]:
    """The innermost axis's strips take the corners, so that the others copy whole runs."""
    bordered = bordered_axes(problem)
    parts = {dim: part(axis, mode, range(axis.out)) for dim, (axis, mode) in bordered.items()}
    for dim in [dim for dim in reversed(program.order) if dim in bordered]:
        (axis, mode), inside = bordered[dim], interiors[dim]
        if not inside:
            yield _Strip(problem, parts)
            return
        ends = [range(inside.start), range(inside.stop, axis.out)]
        for outputs in filter(None, ends):
            yield _Strip(problem, parts | {dim: part(axis, mode, outputs)})
        parts = parts | {dim: part(axis, mode, inside)}


def _interior_problem(problem: Problem, inside: dict[int, range]) -> Problem:
    """The problem of only those outputs, which need no border."""
    axes = dict(zip(problem.dims, problem.axes, strict=True))
    for dim, (axis, _) in bordered_axes(problem).items():
        before = -axis.start(inside[dim].start)
        axes[dim] = replace(axis, out=len(inside[dim]), before=before, after=0)
    return replace(problem, axes=tuple(axes.values()), borders=())


def _pool_copy(program: "Program", rule: Rule, strip: _Strip, buffers: "Buffers") -> None:
    """Compute a strip's outputs from padded copies of the sources."""
    used = dict(buffers)
    for name, _, _ in [operand for operand in rule.operands if operand.is_source]:
        used[name] = strip.inputs(program, name, buffers[name])
    for name, _, _ in [operand for operand in rule.operands if operand.is_at_target]:
        used[name] = strip.outputs(buffers[name])
    program.forward(rule, strip.problem, **used)
    if rule.numbering == "plane":
        strip.correct_indices(program, used["indices"])


def forward(program: "Program", rule: Rule, problem: Problem, buffers: "Buffers") -> None:
    inside = _interiors(problem, program, rule)
    if all(inside.values()) and rule.whole_window:  # whose windows with padding are slow
        cropped = {n.name: buffers[n.name].cropped(inside) for n in rule.operands if n.is_at_target}
        program.forward(rule, _interior_problem(problem, inside), **buffers | cropped)
    elif all(inside.values()):
        # The plain pass writes the edges too, which keeps its rows whole and aligned.
        program.forward(rule, replace(problem, borders=()), **buffers)
    for strip in _strips(problem, program, inside):
        _pool_copy(program, rule, strip, buffers)


def backward(program: "Program", rule: Rule, problem: Problem, buffers: "Buffers") -> None:
    sources = [operand.name for operand in rule.operands if operand.is_source]
    (result,) = [operand.name for operand in rule.operands if operand.is_written]
    dx = buffers[result]
    inside = _interiors(problem, program, rule)
    if all(inside.values()):
        plain = _interior_problem(problem, inside)
        program.backward(rule, plain, **buffers | {n: buffers[n].cropped(inside) for n in sources})
    else:
        program.map(Zeros(dx.layout.dtype), problem.shape, y=dx)
    for strip in _strips(problem, program, inside):
        used = buffers | {name: strip.outputs(buffers[name]) for name in sources}
        for name, _, _ in [operand for operand in rule.operands if operand.role == "pointwise"]:
            used[name] = strip.inputs(program, name, buffers[name])
        used[result] = program.temporary(strip.problem.shape, dx.layout.dtype)
        program.backward(rule, strip.problem, **used)
        strip.add_back(program, used[result], dx)
