"""The ways to run a pass on a GPU. Each schedule's file has the name that `explain` prints."""

from poolkit._tiles.device import Schedule

from . import (
    argmax_runs,
    block_reduce,
    block_scans,
    chain,
    channels,
    general,
    hashing,
    planes,
    radix,
    scans,
    selection,
    shared,
)

SCHEDULES = (
    Schedule(chain.chain, chain.chain_of),
    Schedule(block_scans.block_scans),
    Schedule(scans.scans),
    Schedule(argmax_runs.argmax_runs),
    Schedule(block_reduce.block_reduce),
    Schedule(shared.shared),
    Schedule(channels.channels),
    Schedule(general.general),
)
"""A pass gets the first of these that accepts it. The last accepts every pass."""

WHOLE_WINDOW_SCHEDULES = (
    Schedule(planes.planes),
    Schedule(radix.radix),
    Schedule(hashing.hashing),
    Schedule(selection.selection),
)
"""The same for the rules that take each window at once: unpooling, quantiles and the mode."""
