"""The CPU's schedules. Each is in the file of the name that `explain` prints.

The other files here hold the kernels and operand accessors that several schedules share.
"""

from poolkit._tiles.device import Schedule

from . import (
    argmax_runs,
    bands,
    bisection,
    channels,
    doubling,
    general,
    histograms,
    inputs,
    insertion,
    planes,
    rows,
    scans,
    scatter,
    selection,
    slabs,
    staging,
    taps,
    tournaments,
)

# A pass takes the first schedule that accepts it. The last accepts everything.
SCHEDULES = (
    Schedule(slabs.slabs, slabs.chained),
    Schedule(bands.bands, bands.chained),
    Schedule(scatter.scatter),
    Schedule(doubling.doubling),
    Schedule(scans.scans),
    Schedule(argmax_runs.argmax_runs),
    Schedule(taps.taps),
    Schedule(rows.rows),
    Schedule(channels.channels),
    Schedule(inputs.inputs),
    Schedule(general.general),
)

# The same for the rules that take each window or plane at once: quantiles, the mode and unpooling.
WHOLE_WINDOW_SCHEDULES = (
    Schedule(planes.planes),
    Schedule(insertion.insertion),
    Schedule(staging.staging),
    Schedule(tournaments.tournaments),
    Schedule(histograms.histograms),
    Schedule(bisection.bisection),
    Schedule(selection.selection),
)

# The passes inside a slab choose among these, since slabs do not nest.
INNER_SCHEDULES = tuple(
    each for each in SCHEDULES if each.name not in ("slabs", "bands", "scatter")
)
