"""Decides whether a separable pass is cut into legs."""

from poolkit._codegen.device import Device
from poolkit._codegen.geometry import Taps
from poolkit._codegen.legs import Scratch, by_axis, by_part
from poolkit._codegen.stencil import Stencil


def in_legs(stencil: Stencil, device: Device, scratch: Scratch) -> list[Stencil]:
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
    return [done for leg in legs for done in in_legs(leg, device, scratch)]
