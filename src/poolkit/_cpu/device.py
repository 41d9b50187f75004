"""The CPU as a device."""

import functools
from dataclasses import dataclass

from poolkit._ir import compiler
from poolkit._ir.target import Target
from poolkit._native import loader
from poolkit._native.launches import Launch
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.device import Schedule

from . import costs
from .kernel import CpuKernel
from .runtime import thread_pool
from .schedules import SCHEDULES, WHOLE_WINDOW_SCHEDULES
from .targets import runnable

# Ctrl-C is heard between bursts of about a tenth of a second for each thread.
_BURST_COST = 1 << 31


@dataclass(frozen=True)
class Cpu:
    target: Target
    schedules: tuple[Schedule, ...] = SCHEDULES
    whole_window_schedules: tuple[Schedule, ...] = WHOLE_WINDOW_SCHEDULES

    align = 1

    @property
    def name(self) -> str:
        return f"cpu ({self.target.name})"

    @property
    def hardware(self) -> Target:
        return self.target

    def goes_by_axis(self, stencil: Stencil) -> bool:
        cached = [each.fit for each in self.schedules if each.fit_chain]
        declined = (isinstance(fit(stencil, self.target), str) for fit in cached)
        return (costs.is_crowded(stencil) or costs.repeats_rows(stencil)) and all(declined)

    def parts(self, stencil: Stencil) -> int:
        """The count is the same for any number of threads, since it sets the order of a sum."""
        inner = stencil.dims[-1]
        together = 1 if inner.access else min(inner.targets, 64)
        return min(256 * together // stencil.targets, stencil.volume * together >> 14)

    def launch(
        self, label: str, kernel: CpuKernel, template: CpuKernel, arguments: bytes
    ) -> Launch:
        source = functools.partial(template.source, isa=self.target)
        cost = kernel.cost * kernel.stencil.rule.code_size
        return Launch.of(
            arguments,
            start=thread_pool.start(),
            code=loader.load(label, template, self.target, source),
            end=kernel.units,
            threads=kernel.most_threads,
            burst=max(kernel.units * _BURST_COST // cost, 1) if cost >= _BURST_COST else 0,
        )

    def code(self, label: str, template: CpuKernel, language: str) -> str:
        text = template.source(label, self.target)
        return text if language == "llvm" else compiler.to_assembly(text, self.target)

    def may_load(self, queue: int) -> bool:
        return True

    def error(self, status: int) -> Exception:
        return AssertionError(f"a CPU's launch cannot fail, but gave {status}")


@functools.cache
def host() -> Cpu:
    return Cpu(runnable()[0])
