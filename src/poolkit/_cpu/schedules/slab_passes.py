"""The passes over one slab: where their local arrays lie, and the transposes between them."""

import math
from dataclasses import replace

from poolkit._cpu import costs
from poolkit._cpu.kernel import LINE, CpuKernel
from poolkit._ir.target import Target
from poolkit._ir.values import ceil_div
from poolkit._stencil.parameters import Static
from poolkit._stencil.stencil import BufferRef, Stencil

from .chain import Block, Chain, Use, moved, uses
from .slab_kernel import NextSlab, SlabPass, StencilPass
from .tiled_kernel import Tiled
from .transpose import Transpose, side_of


class SlabPasses:
    """Turns the passes of a chain, one after another, into `passes` over one `block` of it.

    A transposed pass has the slab's planes innermost, where they fill the lanes of its vectors.
    """

    def __init__(self, chain: Chain, block: Block, isa: Target) -> None:
        self.chain, self._isa = chain.cut(block).by_axis(), isa
        self.passes: list[SlabPass] = []
        self._planes = chain.leading - 1
        self._channels = block.get(len(chain.extents) - 1) if chain.channels else None
        self._end_slot = self.chain.end_slot
        # The slot that holds an array, by its own slot and whether it is transposed there.
        self._copies = {(slot, False): slot for slot in chain.outside}
        self._sizes: dict[int, int] = {}
        self._lives: dict[int, range] = {}

    def add(self, stencil: Stencil, transposed: bool) -> None:
        for use in uses(stencil):
            is_missing = (use.slot, transposed) not in self._copies
            if is_missing and not (use.operand.is_written or use.operand.is_uniform):
                self._transpose(use, inwards=transposed)
        placed = moved(stencil, lambda use: self._placed(use, transposed))
        if transposed:
            dims = list(placed.dims)
            dims.append(dims.pop(self._planes))
            placed = replace(placed, dims=tuple(dims))
        inner = StencilPass.of(placed, self._isa)
        if self._channels:
            inner = replace(inner, kernel=self._strided(inner.kernel, self._channels))
        self.passes.append(inner)
        for use in uses(stencil):
            if transposed and use.operand.is_written and use.slot in self.chain.outside:
                self._transpose(use, inwards=False)

    def _placed(self, use: Use, transposed: bool) -> Use:
        """An operand of the pass that is about to be added, in the copy that it needs."""
        if use.operand.is_uniform or (use.slot in self.chain.outside and not transposed):
            return use
        if (use.slot, transposed) not in self._copies:
            taken = use.slot in self._copies.values()
            self._copies[use.slot, transposed] = self._end_slot if taken else use.slot
            self._end_slot += taken
        slot, now = self._copies[use.slot, transposed], len(self.passes)
        self._sizes[slot] = ceil_div(use.bytes, LINE) * LINE
        self._lives[slot] = range(self._lives.get(slot, [now])[0], now + 1)
        strides = use.dense().strides
        if transposed:
            strides = [stride * use.shape[self._planes] for stride in strides]
            strides[self._planes] = use.operand.size
        return use._replace(slot=slot, strides=strides)

    def _transpose(self, use: Use, inwards: bool) -> None:
        planes, vectors = self._placed(use, False), self._placed(use, True)
        pitch, lanes = planes.strides[self._planes], use.shape[self._planes]
        self.passes.append(
            Transpose(
                BufferRef(planes.slot),
                BufferRef(vectors.slot),
                pitch,
                math.prod(use.shape[self._planes + 1 :]),
                use.operand.type.bits,
                lanes,
                side_of(self._isa, pitch, use.operand.size, lanes),
                inwards,
                prefetches=use.slot in self.chain.outside,
            )
        )

    def _strided(self, kernel: CpuKernel, channels: int) -> CpuKernel:
        """`kernel`, adapted to a slab that has only some `channels` of each pixel.

        Pixels that lie far apart evict each other, so it takes whole cache lines, and prefetches.
        """
        stencil = kernel.stencil
        far = any(ref.slot in self.chain.outside for ref in stencil.refs)
        if not (isinstance(kernel, Tiled) and far):
            return kernel
        *outer, split = kernel.splits
        count = costs.vectors_per_line(stencil, split.lanes)
        splits = *outer, replace(split, count=max(count, split.count))
        return replace(kernel, splits=splits, prefetch_distance=Static(channels))

    def spread_prefetches(self) -> None:
        """Move the transposes' prefetches into the passes that compute, where they cost nothing."""
        for number, each in enumerate(self.passes):
            if not (isinstance(each, Transpose) and each.prefetches):
                continue
            carriers = [
                (len(work.ahead), index, work, use.operand.name)
                for index, work in enumerate(self.passes)
                if isinstance(work, StencilPass)
                for use in uses(work.kernel.stencil)
                if self._sizes.get(use.slot) == self._sizes[each.vectors.slot]
                and use.operand.type.bits == each.bits
            ]
            if carriers and each.pitch == each.length * each.bits // 8:
                _, index, work, name = min(reversed(carriers), key=lambda entry: entry[:2])
                ahead = NextSlab(name, each.planes.slot, each.lanes * each.pitch)
                self.passes[index] = replace(work, ahead=(*work.ahead, ahead))
                self.passes[number] = replace(each, prefetches=False)

    def offsets(self) -> tuple[dict[int, int], int]:
        """Each local array's offset by slot, and their bytes. Later ones reuse the dead's room."""
        offsets: dict[int, int] = {}
        for slot, life in self._lives.items():
            offset = 0
            for other in sorted(offsets, key=offsets.__getitem__):
                is_alive = self._lives[other].stop > life.start
                if is_alive and offsets[other] < offset + self._sizes[slot]:
                    offset = max(offset, offsets[other] + self._sizes[other])
            offsets[slot] = offset
        return offsets, max([offsets[slot] + self._sizes[slot] for slot in offsets], default=0)
