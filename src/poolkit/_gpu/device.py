"""A GPU as a device."""

import functools
from dataclasses import dataclass
from typing import Any

from poolkit._ir import cache
from poolkit._ir.target import Target
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.device import Launch, Schedule

from .builder import CHUNK
from .kernel import Chip, GpuKernel
from .ptx import ptx
from .runtime import driver
from .schedules import SCHEDULES
from .targets import target_for


@dataclass(frozen=True)
class Gpu:
    number: int
    name: str
    target: Target
    chip: Chip
    schedules: tuple[Schedule, ...] = SCHEDULES

    align = CHUNK

    @property
    def hardware(self) -> Chip:
        return self.chip

    def goes_by_axis(self, stencil: Stencil) -> bool:
        limit = 169 if len(stencil.rule.state) == 1 else 81
        return stencil.overlap > limit or max(dim.overlap for dim in stencil.dims) > 32

    def parts(self, stencil: Stencil) -> int:
        if max(dim.overlap for dim in stencil.dims) > 3:
            return 1
        inner = stencil.dims[-1]
        # A team puts up to a block on each contiguous window; elsewhere a thread takes a vector.
        together = min(inner.length // 4, 256) or 1 if inner.access else 1
        threads = stencil.targets * together // (1 if inner.access else 4) or 1
        return min(1024 * self.chip.sm_count // threads, stencil.volume // together // 32)

    def load(self, template: GpuKernel) -> Any:
        return cache.load(
            (template, self.target),
            self.number,
            lambda symbol: ptx(template, symbol, self.target).encode(),
            functools.partial(driver.load, self.number),
        )

    def launcher(self, code: Any, kernel: GpuKernel, arguments: bytes) -> Launch:
        shape = int(kernel.blocks), int(kernel.threads), kernel.shared_bytes
        return driver.launcher(self.number, code, *shape, arguments)


@functools.cache
def gpu_at(number: int) -> Gpu:
    major, minor, sm_count, shared_bytes = (
        driver.attribute(number, name)
        for name in (
            "COMPUTE_CAPABILITY_MAJOR",
            "COMPUTE_CAPABILITY_MINOR",
            "MULTIPROCESSOR_COUNT",
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
        )
    )
    name = f"cuda:{number} ({driver.device_name(number)})"
    chip = Chip(sm_count, shared_bytes, small_traffic=sm_count << 17)
    return Gpu(number, name, target_for(10 * major + minor), chip)
