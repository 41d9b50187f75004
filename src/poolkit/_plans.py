"""The one cache of plans. The code generator loads with the first, so that importing is quick."""

import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from ._problem.bounded_cache import BoundedCache
from ._problem.jobs import Job
from ._problem.layout import Align, each_alignment
from ._problem.lock import GENERATING

if TYPE_CHECKING:
    from ._plan import Plan
    from ._tiles.device import Device

_plans: BoundedCache[Hashable, "Plan"] = BoundedCache(1024)


@functools.cache
def device_at(gpu: int | None) -> "Device":
    """The GPU of that ordinal, or for None the CPU."""
    with GENERATING:
        if gpu is None:
            from ._cpu.device import host

            return host()
        from ._gpu.device import gpu_at

        return gpu_at(gpu)


def plan_for(job: Job, strides: Sequence[tuple[int, ...]], gpu: int | None, align: Align) -> "Plan":
    """The plan of a job whose inputs and outputs have those byte strides. See `Plan`."""
    device = device_at(gpu)
    key = job, tuple(strides), gpu, each_alignment(align, len(strides), device.align)
    plan = _plans.get(key)
    if plan is None:
        with GENERATING:
            from ._plan import Plan

            plan = _plans.get(key) or _plans.keep(key, Plan(job, strides, device, align))
    return plan
