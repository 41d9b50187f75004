"""The backward operators of a net."""

from collections.abc import Sequence
from dataclasses import replace

from ._definitions import OperatorDef
from ._operators import SCHEMAS, slots


def backward_pass(
    ops: Sequence[OperatorDef], seeds: dict[str, str | None]
) -> tuple[list[OperatorDef], dict[str, str]]:
    """The operators to append, and each blob's gradient. A seed of None is filled with ones."""
    # The gradients of the blobs as they are at the point that the walk has reached.
    live = {y: seed or f"{y}_autogen_grad" for y, seed in seeds.items()}
    added = [
        OperatorDef("ConstantFill", [y], [live[y]], {"value": 1.0})
        for y, seed in seeds.items()
        if not seed
    ]
    gradients, overwritten = dict(live), set[str]()
    for op in reversed(ops):
        blobs = slots(op)
        if dy := live.pop(op.output[0], None):
            x, dx = op.input[0], f"{op.input[0]}_grad"
            # A blob that forks has a gradient from each branch, and those add up.
            part = f"_{dx}_autosplit_{len(added)}" if x in live else dx
            added.append(_gradient(op, blobs | {"dY": dy}, part, overwritten))
            if x in live:
                added.append(OperatorDef("Sum", [live[x], part], [dx]))
            live[x] = gradients[x] = dx
        for name in op.output[1:]:
            if name in live:
                raise RuntimeError(f"{op}: blob {name!r} holds indices, which have no gradient")
        overwritten.update(op.output)
    return added, gradients


def _gradient(
    op: OperatorDef, blobs: dict[str, str], dx: str, overwritten: set[str]
) -> OperatorDef:
    type = op.type + "Gradient"
    if type not in SCHEMAS:
        raise RuntimeError(f"{op}: {op.type} has no gradient operator")
    needed = SCHEMAS[type].inputs
    for slot in needed:
        if slot != "dY" and blobs[slot] in overwritten:
            raise RuntimeError(
                f"{op}: its gradient needs blob {blobs[slot]!r}, which a later operator overwrites"
            )
    inputs = [blobs[slot] for slot in needed]
    return replace(op, type=type, input=inputs, output=[dx], arg=dict(op.arg))
