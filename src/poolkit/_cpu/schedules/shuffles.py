"""A vector of elements that lie near each other, but not side by side."""

from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Type, Value, shuffle


def load_picks(pointer: Pointer, type: Type, picks: list[int]) -> Value:
    """The distinct elements `picks` from `pointer`. Nothing is read beyond the outermost two."""
    lanes, first = len(picks), min(picks)
    last_start = max(picks) + 1 - lanes
    starts = [*range(first, last_start, lanes), last_start]
    vectors = [(pointer + start * type.size).load(type.times(lanes)) for start in starts]
    moved_back = first + (len(starts) - 1) * lanes - last_start
    return shuffle(vectors, [n - first + moved_back * (n >= last_start) for n in picks])
