"""A job's kernels on one device, for one set of strides."""

import struct
from collections.abc import Sequence

from poolkit._problem.jobs import Job
from poolkit._problem.layout import Layout
from poolkit._problem.recent import Recent
from poolkit._stencil.parameters import abstract
from poolkit._stencil.stencil import FIRST_ARRAY, BufferRef
from poolkit._tiles.device import Device, Kernel, Launch

from .lowering import lower
from .program import Buffer, Program

# A layer's first shapes get kernels with their sizes compiled in, and so do a few more once they
# have been run often. All others share a kernel, so a stream of sizes does not keep compiling.
FIRST_SHAPES = 3
HOT_SHAPES = 16
HOT_CALLS = 100

_specialised: Recent[object, set[str]] = Recent(4096)


def forget_shapes() -> None:
    """Let each layer's next shapes count as its first."""
    _specialised.clear()


def _launcher(kernel: Kernel, device: Device, allowed: int) -> Launch:
    """Specialised, unless the layer already has `allowed` such kernels."""
    layer = device.name, kernel.stencil.layer
    shapes = _specialised.get(layer) or _specialised.keep(layer, set())
    template, arguments = abstract(kernel, specialise=True)
    if len(shapes) < allowed:
        shapes.add(repr(template))
    elif repr(template) not in shapes:
        template, arguments = abstract(kernel, specialise=False)
    return device.launcher(device.load(template), kernel, arguments)


class Plan:
    """`strides` has an entry for each input and then each output of `job`.

    Every address given to `run`, and that of `scratch` bytes of the caller's, must be a multiple
    of `align`. Kernels are compiled by `compile` or by the first run.
    """

    def __init__(
        self, job: Job, strides: Sequence[tuple[int, ...]], device: Device, align: int = 1
    ) -> None:
        specs = [*job.inputs, *job.outputs]
        buffers = {
            spec.name: Buffer(
                BufferRef(FIRST_ARRAY + number), Layout(spec.shape, steps, spec.dtype)
            )
            for number, (spec, steps) in enumerate(zip(specs, strides, strict=True))
        }
        lead = buffers.get("dx") or buffers[specs[0].name]
        program = Program(device, min(align, device.align), lead.layout.order)
        if all(0 not in spec.shape for spec in job.outputs):
            lower(job, program, buffers)
        self.steps, self._device = program.steps, device
        self._workspace = program.scratch
        self.scratch = self._workspace + max([s.kernel.workspace for s in self.steps], default=0)
        self._pack = struct.Struct(f"dd{FIRST_ARRAY + len(specs)}Q").pack
        self._launches: list[Launch] | None = None
        self._calls = 0

    def compile(self, allowed: int = FIRST_SHAPES) -> list[Launch]:
        self._launches = [_launcher(step.kernel, self._device, allowed) for step in self.steps]
        return self._launches

    def run(
        self,
        addresses: Sequence[int],
        scratch: int = 0,
        stream: int = 0,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        self._calls += 1
        launches = self._launches
        if launches is None:
            launches = self.compile()
        elif self._calls == HOT_CALLS:
            launches = self.compile(HOT_SHAPES)
        frame = self._pack(alpha, beta, scratch, scratch + self._workspace, *addresses)
        for launch in launches:
            launch(frame, stream)

    def __str__(self) -> str:
        lines = [f"pass {number}: {step}" for number, step in enumerate(self.steps, 1)]
        return "\n".join([*lines, f"scratch: {self.scratch} bytes"])
