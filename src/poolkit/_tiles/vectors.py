"""A loop over a run of neighbouring sources, a vector at a time."""

from collections.abc import Callable

from poolkit._ir.builder import Builder, State
from poolkit._ir.values import Number, Value, maximum, minimum
from poolkit._stencil.sites import Index


def fold_vectors(
    builder: Builder,
    run: tuple[Number, Number],
    size: Number,
    lanes: int,
    state: State,
    add: Callable[[State, Index], State],
) -> State:
    """`state = add(state, vector)` over a `run` of positions on an axis of at least `lanes`.

    A last partial vector stays inside the axis, and its `valid` says which lanes are new.
    """
    (first, stop), ramp = run, builder.vector(range(lanes))

    def whole(at: Value, state: State) -> State:
        return add(state, Index(at, at + ramp))

    def partial(at: Value, state: State) -> State:
        start = minimum(at, size - lanes)
        return add(state, Index(start, start + ramp, (start + ramp >= at) & (start + ramp < stop)))

    end = first + maximum(stop - first, 0) // lanes * lanes
    return builder.fold(end, stop, builder.fold(first, end, state, whole, lanes), partial, lanes)
