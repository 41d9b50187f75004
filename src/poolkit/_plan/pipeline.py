"""Decides whether an associative pass is split into several."""

import math
from dataclasses import dataclass

from poolkit._problem.memo import cached_property
from poolkit._stencil.access import Access
from poolkit._stencil.passes import (
    Scratch,
    by_axis,
    in_stages,
    read_once,
    split_reduction,
    transposed_stages,
)
from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import unrolls
from poolkit._tiles.device import Device

from .step import Step

# The windows that an input may gather from. Stages cost more as a GPU's launches, and less where
# long blocks of inputs share their windows.
_MOST_GATHERED = 12
_MOST_GATHERED_ON_A_GPU = 64
_MOST_GATHERED_IN_BLOCKS = 2
_LONG_BLOCK = 32
_MOST_SPREAD = 16

# From this overlap along an axis on, schedules read each source only once or twice.
_SCANNED_OVERLAP = 10

# A GPU's threads share the rows of a window, so no part's are cut shorter than this.
_SHARED_ROW = 256


@dataclass(frozen=True)
class Pipeline:
    """The passes of some slices. Each slice reuses the same `scratch` bytes."""

    passes: list[Stencil]
    device: Device
    scratch: int = 0

    @staticmethod
    def of(slices: list[Stencil], device: Device, start: int) -> "Pipeline":
        """The pipeline whose scratch begins at offset `start`."""
        passes, end = [], start
        for stencil in slices:
            scratch = Scratch(start, device.align)
            passes += _in_passes(stencil, device, scratch)
            end = max(end, scratch.size)
        return Pipeline(passes, device, end - start)

    @cached_property
    def steps(self) -> list[Step]:
        return [Step(stencil, self.device) for stencil in self.passes]

    def fits(self, allowed: float) -> bool:
        """Whether the states between its passes and within its kernels fit in `allowed` bytes."""
        # Choosing kernels takes time, so it waits until the passes alone fit.
        left = allowed - self.scratch
        return left >= 0 and all(step.kernel.kept_states <= left for step in self.steps)


def _stages(dim: Dim, device: Device) -> list[Access]:
    """The stages of a gradient whose inputs would each gather many windows, or else none."""
    axis = dim.regular
    if not (axis and dim.access) or dim.access.forward or dim.access.border or unrolls(dim):
        return []
    most = _MOST_GATHERED_ON_A_GPU if device.target.is_gpu else _MOST_GATHERED
    if not device.target.is_gpu and math.gcd(axis.window, axis.stride) >= _LONG_BLOCK:
        most = _MOST_GATHERED_IN_BLOCKS
    if min(axis.overlap, axis.out) <= most:
        return []
    stages = transposed_stages(axis)
    # Spread out, windows that are mostly padding would outgrow both arrays.
    spread = max(each.axis.size for each in stages)
    return stages if spread <= _MOST_SPREAD * (axis.size + axis.out) else []


def _rereads_at_a_cost(stencil: Stencil, device: Device) -> bool:
    """Whether short windows would work out the same costly state several times."""
    dims = [stencil.dims[dim] for dim in stencil.windowed]
    short = all(unrolls(dim) and dim.overlap < _SCANNED_OVERLAP for dim in dims)
    return stencil.rule.costly_read and short and stencil.overlap > 1 and not device.target.is_gpu


def _in_passes(stencil: Stencil, device: Device, scratch: Scratch) -> list[Stencil]:
    accesses = {dim: each.access for dim, each in enumerate(stencil.dims) if each.access}
    if not stencil.rule.associative or not accesses or stencil.rule.pivot_taps:
        return [stencil]
    staged = {dim: stages for dim in accesses if (stages := _stages(stencil.dims[dim], device))}
    if _rereads_at_a_cost(stencil, device):
        passes = read_once(stencil, scratch)
    elif len(accesses) > 1 and (staged or device.goes_by_axis(stencil)):
        passes = [
            each.canonicalised(spreads=True) for each in by_axis(stencil, scratch, borrows=True)
        ]
    elif staged:
        passes = in_stages(stencil, *staged.popitem(), scratch)
    else:
        most = {dim: access.length for dim, access in accesses.items()}
        if device.target.is_gpu and len(most) > 1 and stencil.dims[-1].access:
            most[len(stencil.dims) - 1] //= _SHARED_ROW
        cut = max(most, key=most.__getitem__)
        whole = all(access.forward and access.parts == 1 for access in accesses.values())
        parts = min(device.parts(stencil), most[cut]) if whole else 1
        if not device.target.is_gpu:  # a CPU is quickest on parts that keep the rows whole
            cut = next(dim for dim in accesses if accesses[dim].length >= parts)
        if parts < 2:
            return [stencil]
        # A power of two, so that few kernels serve all sizes.
        passes = split_reduction(stencil, cut, 1 << (parts.bit_length() - 1), scratch)
    return [final for each in passes for final in _in_passes(each, device, scratch)]
