"""Decides whether a separable pass is cut into legs."""

import functools
from dataclasses import dataclass

from poolkit._stencil.passes import Scratch, by_axis, split_reduction
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.device import Device

from .step import Step


@dataclass(frozen=True)
class Pipeline:
    """The legs of some slices, which use the same `scratch` bytes in turn."""

    passes: list[Stencil]
    device: Device
    scratch: int = 0

    @staticmethod
    def of(slices: list[Stencil], device: Device, start: int) -> "Pipeline":
        """With their scratch from offset `start` on."""
        passes, end = [], start
        for stencil in slices:
            passes += _in_passes(stencil, device, scratch := Scratch(start))
            end = max(end, scratch.size)
        return Pipeline(passes, device, end - start)

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [Step(leg, self.device) for leg in self.passes]

    def fits(self, allowed: float) -> bool:
        # Choosing kernels takes time, so it waits until the legs alone fit.
        room = allowed - self.scratch
        return room >= 0 and all(step.kernel.kept_states <= room for step in self.steps)


def _in_passes(stencil: Stencil, device: Device, scratch: Scratch) -> list[Stencil]:
    windowed = [dim for dim in stencil.dims if dim.access]
    if not stencil.rule.associative or not windowed:
        return [stencil]
    if len(windowed) > 1 and device.goes_by_axis(stencil):
        passes = by_axis(stencil, scratch, borrows=True)
    else:
        longest = max(windowed, key=lambda dim: dim.length)
        accesses = [dim.access for dim in windowed if dim.access]
        whole = all(access.forward and access.parts == 1 for access in accesses)
        parts = min(device.parts(stencil), longest.length) if whole else 1
        if parts < 2:
            return [stencil]
        # A power of two, so that few kernels serve all sizes.
        passes = split_reduction(
            stencil, stencil.dims.index(longest), 1 << parts.bit_length() - 1, scratch
        )
    return [done for leg in passes for done in _in_passes(leg, device, scratch)]
