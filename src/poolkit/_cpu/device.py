"""The CPU as a device."""

import ctypes
import functools
from dataclasses import dataclass

from poolkit._ir.target import Target
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.device import Launch, Schedule

from .kernel import CpuKernel
from .runtime import loader, threads, workers
from .schedules import SCHEDULES, slabs
from .targets import runnable

# Ctrl-C is heard between bursts of about a tenth of a second for each thread.
_BURST_COST = 1 << 31

_Function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 3)


@dataclass(frozen=True)
class Cpu:
    target: Target
    schedules: tuple[Schedule, ...] = SCHEDULES

    align = 1

    @property
    def name(self) -> str:
        return f"cpu ({self.target.name})"

    @property
    def hardware(self) -> Target:
        return self.target

    def goes_by_axis(self, stencil: Stencil) -> bool:
        crowded = stencil.overlap > 49 or max(dim.overlap for dim in stencil.dims) > 12
        return crowded and bool(slabs.declines(stencil, self.target))

    def parts(self, stencil: Stencil) -> int:
        """The same for any number of threads, since it sets the order of a sum."""
        inner = stencil.dims[-1]
        together = 1 if inner.access else min(inner.targets, 64)
        return min(256 * together // stencil.targets, stencil.volume * together >> 14)

    def load(self, template: CpuKernel) -> int:
        return loader.load(template, self.target, lambda name: template.source(name, self.target))

    def launcher(self, code: int, kernel: CpuKernel, arguments: bytes) -> Launch:
        units, function = kernel.units, _Function(code)
        most, cost = kernel.most_threads, kernel.cost * kernel.stencil.rule.code_size
        if most < 2 and cost < _BURST_COST:
            return lambda frame, _: function(arguments + frame, 0, units, 0)
        if cost < _BURST_COST:
            return lambda frame, _: workers.run(code, arguments + frame, 0, units, most)

        def launch(frame: bytes, _: int) -> None:
            step = max(units * _BURST_COST // cost, 1) * threads.get_num_threads()
            for first in range(0, units, step):
                workers.run(code, arguments + frame, first, min(first + step, units), most)

        return launch


@functools.cache
def host() -> Cpu:
    return Cpu(runnable()[0])
