"""Decides whether a separable pass is cut into legs."""

import functools
from dataclasses import dataclass

from poolkit._codegen.device import Device
from poolkit._codegen.geometry import Taps
from poolkit._codegen.legs import Scratch, by_axis, by_part
from poolkit._codegen.stencil import Stencil

from .step import Step


@dataclass(frozen=True)
class Relays:
    """The legs of some slices, which use the same `scratch` bytes in turn."""

    legs: list[Stencil]
    device: Device
    scratch: int = 0

    @staticmethod
    def of(slices: list[Stencil], device: Device, start: int) -> "Relays":
        """With their scratch from offset `start` on."""
        legs, end = [], start
        for stencil in slices:
            legs += _in_legs(stencil, device, scratch := Scratch(start))
            end = max(end, scratch.size)
        return Relays(legs, device, end - start)

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [Step(leg, self.device) for leg in self.legs]

    def fits(self, allowed: float) -> bool:
        # Choosing kernels takes time, so it waits until the legs alone fit.
        room = allowed - self.scratch
        return room >= 0 and all(step.kernel.kept_states <= room for step in self.steps)


def _in_legs(stencil: Stencil, device: Device, scratch: Scratch) -> list[Stencil]:
    reaching = [dim for dim in stencil.dims if dim.reach]
    if not stencil.rule.separable or not reaching:
        return [stencil]
    if len(reaching) > 1 and device.goes_by_axis(stencil):
        legs = by_axis(stencil, scratch, borrows=True)
    else:
        longest = max(reaching, key=lambda dim: dim.length)
        whole = all(isinstance(dim.reach, Taps) and dim.reach.parts == 1 for dim in reaching)
        parts = min(device.parts(stencil), longest.length) if whole else 1
        if parts < 2:
            return [stencil]
        # A power of two, so that few kernels serve all sizes.
        legs = by_part(stencil, stencil.dims.index(longest), 1 << parts.bit_length() - 1, scratch)
    return [done for leg in legs for done in _in_legs(leg, device, scratch)]
