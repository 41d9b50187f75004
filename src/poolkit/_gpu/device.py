"""A GPU as a device."""

import functools
from dataclasses import dataclass

from poolkit._ir import cache
from poolkit._ir.target import Target
from poolkit._native.launches import Launch
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import unrolls
from poolkit._tiles.device import Schedule

from .builder import CHUNK, PtxBuilder
from .kernel import Chip, GpuKernel
from .ptx import ptx
from .runtime import driver, launch
from .schedules import SCHEDULES, WHOLE_WINDOW_SCHEDULES, chain
from .schedules.block_reduce import MOST_SPLIT_OVERLAP, block_reduce, column_parts
from .targets import target_for

# A thread loads so many unrolled taps in less time than a second launch takes.
_FEW_TAPS = 128
_TAPS_A_PART = 32
# The states of rows so long are few beside their elements.
_LONG_ROW = 64


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    name: str
    target: Target
    chip: Chip
    schedules: tuple[Schedule, ...] = SCHEDULES
    whole_window_schedules: tuple[Schedule, ...] = WHOLE_WINDOW_SCHEDULES

    align = CHUNK

    @property
    def hardware(self) -> Chip:
        return self.chip

    def goes_by_axis(self, stencil: Stencil) -> bool:
        if self._leaves_long_loops(stencil):
            return True
        if not chain.is_crowded(stencil):
            # Splitting one axis into parts cannot give a few large windows enough threads.
            longest = max(dim.length for dim in stencil.dims)
            forward = all(dim.access.forward for dim in stencil.dims if dim.access)
            return (
                forward and not stencil.dims[-1].access and 4 * self.parts(stencil) > longest >= 16
            )
        chains = any(schedule.fit is chain.chain for schedule in self.schedules)
        return not chains or isinstance(chain.chain(stencil, self.chip), str)

    def _leaves_long_loops(self, stencil: Stencil) -> bool:
        """Whether parts of one axis would leave each thread a loop over two more, as in a view."""
        dims = [stencil.dims[dim] for dim in stencil.windowed]
        if len(dims) < 3 or not all(dim.is_whole for dim in dims) or self.parts(stencil) < 2:
            return False
        return dims[-1].length >= _LONG_ROW or stencil.traffic < self.chip.small_traffic // 16

    def parts(self, stencil: Stencil) -> int:
        if (parts := column_parts(stencil, self.chip)) is not None:
            return parts
        if max(dim.overlap for dim in stencil.dims) > MOST_SPLIT_OVERLAP:
            return 1
        if stencil.volume <= _FEW_TAPS and all(unrolls(stencil.dims[n]) for n in stencil.windowed):
            return 1
        inner = stencil.dims[-1]
        if inner.access:  # up to a block's threads share each contiguous window
            kernel = block_reduce(stencil, self.chip)
            rows = 1 if isinstance(kernel, str) else kernel.rows
            together = max(min(inner.length // 4 * rows, 256), 1)
            threads = stencil.targets * together
        else:  # a thread takes a vector of windows
            together, threads = 1, max(stencil.targets // 4, 1)
        taps = stencil.volume // together
        if inner.access and taps >= 2 * _TAPS_A_PART:
            # Given a second launch anyway, a thread need not wait for one load after another.
            taps *= _TAPS_A_PART // (CHUNK // stencil.operands[0].size)
        return min(1024 * self.chip.sm_count // threads, taps // _TAPS_A_PART)

    def load(self, label: str, template: GpuKernel) -> int:
        """The driver's handle of an abstracted kernel."""
        return cache.load(
            label,
            (template, self.target),
            self.ordinal,
            lambda symbol: ptx(template, symbol, self.target).encode(),
            functools.partial(driver.load, self.ordinal),
        )

    def launch(
        self, label: str, kernel: GpuKernel, template: GpuKernel, arguments: bytes
    ) -> Launch:
        return Launch.of(
            arguments,
            start=launch.start(),
            code=self.load(label, template),
            context=int(driver.context(self.ordinal)),
            end=kernel.blocks,
            threads=kernel.threads,
            shared_bytes=kernel.shared_bytes,
        )

    def code(self, label: str, template: GpuKernel, language: str) -> str:
        if language == "llvm":
            return template.source(label, PtxBuilder(self.target, template.stencil.wide))
        return ptx(template, label, self.target)

    def may_load(self, queue: int) -> bool:
        return not driver.is_capturing(self.ordinal, queue)

    def error(self, status: int) -> Exception:
        return driver.DriverError(f"cuLaunchKernel failed with {driver.status_name(status)}")


@functools.cache
def gpu_at(ordinal: int) -> Gpu:
    major, minor, sm_count, shared_bytes = (
        driver.attribute(ordinal, name)
        for name in (
            "COMPUTE_CAPABILITY_MAJOR",
            "COMPUTE_CAPABILITY_MINOR",
            "MULTIPROCESSOR_COUNT",
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
        )
    )
    name = f"cuda:{ordinal} ({driver.device_name(ordinal)})"
    chip = Chip(sm_count, shared_bytes, small_traffic=sm_count << 17)
    return Gpu(ordinal, name, target_for(10 * major + minor), chip)
