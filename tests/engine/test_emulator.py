"""The host emulator catches what it claims to."""

import ctypes
from dataclasses import dataclass

import pytest
from support import cases
from support.checks import Bench
from support.emulator import emulator

from poolkit._gpu.kernel import GpuKernel
from poolkit._ir.values import I32
from poolkit._native.launches import Table, entry_from_python
from poolkit._stencil.parameters import abstract


@dataclass(frozen=True)
class Neighbours(GpuKernel):
    """Each thread writes a word of shared memory, and reads one `distance` bytes further on."""

    distance: int
    barrier: bool

    blocks, threads, shared_bytes = 1, 32, 144

    def emit(self, block, frame):
        def write(thread):
            block.shared.step(thread, 4).store(thread.to(I32))

        def read(thread):
            (block.shared.step(thread, 4) + self.distance).load(I32)

        for body in (write, read) if self.barrier else [lambda n: (write(n), read(n))]:
            block.phase(self.threads, body)


def run(distance, barrier):
    stencil = Bench(cases.draw(1), emulator()).steps()[0].kernel.stencil
    kernel = Neighbours(stencil, distance, barrier)
    launch = emulator().launch("neighbours", kernel, *abstract(kernel, specialise=True))
    table = Table(ctypes.addressof(launch), count=1, frame_words=8)
    if status := entry_from_python()(ctypes.addressof(table), bytes(64), 0):
        raise emulator().error(status)


@pytest.mark.parametrize(
    ("distance", "barrier", "fault"),
    [(4, False, "a race"), (2, True, "misaligned"), (-4, True, "outside shared memory")],
)
def test_faults_are_reported(distance, barrier, fault):
    run(4, barrier=True)
    with pytest.raises(AssertionError, match=fault):
        run(distance, barrier)
