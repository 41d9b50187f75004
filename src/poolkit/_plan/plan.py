"""A job's kernels on one device, for one set of strides."""

import ctypes
import math
import struct
from collections.abc import Hashable, Iterator, Sequence

from poolkit._cpu.runtime import threads
from poolkit._native import launches
from poolkit._native.launches import NEVER, Launch, Table
from poolkit._problem.bounded_cache import BoundedCache
from poolkit._problem.jobs import Job
from poolkit._problem.layout import Align, Layout, each_alignment
from poolkit._problem.lock import GENERATING
from poolkit._stencil.parameters import abstract
from poolkit._stencil.stencil import FIRST_ARRAY, BufferRef
from poolkit._tiles.device import Device

from .lowering import lower
from .program import Buffer, Program
from .step import Step

# A layer's first shapes get kernels with their sizes compiled in, and so do a few more once they
# have been run often. All others share a generic kernel, so a stream of sizes stops compiling.
FIRST_SHAPES = 3
HOT_SHAPES = 16
HOT_CALLS = 100
# Likewise a reduction's first windows are compiled in, and the others only once they are hot.
FIRST_WINDOWS = 3

_specialised: BoundedCache[Hashable, set[Hashable]] = BoundedCache(4096)


def forget_shapes() -> None:
    """Let each reduction's next windows, and each layer's next shapes, count as its first."""
    _specialised.clear()


def _is_among_first(group: Hashable, member: Hashable, allowed: float) -> bool:
    """Whether `member` is among the first `allowed` of its group, which it joins if it can."""
    members = _specialised.get(group) or _specialised.keep(group, set())
    if len(members) < allowed:
        members.add(member)
    return member in members


def _launch(step: Step, device: Device, shapes: float, windows: float) -> tuple[Launch, bool]:
    """A step's launch, and whether its kernel is specialised."""
    kernel, stencil = step.kernel, step.kernel.stencil
    reduction = device.name, step.rule_name, stencil.operands
    if kernel.takes_any_window and not _is_among_first(reduction, stencil.window_sizes, windows):
        return device.launch(step.label, kernel, *abstract(kernel, False, any_window=True)), False
    template, arguments = abstract(kernel, True)
    specialised = _is_among_first((reduction, stencil.window_sizes), repr(template), shapes)
    if not specialised:
        template, arguments = abstract(kernel, False)
    return device.launch(step.label, kernel, template, arguments), specialised


class Plan:
    """A job's passes, and once they are compiled the `table` through which native code runs them.

    `strides` has an entry for each input and then each output of `job`. The arrays' addresses
    must be multiples of `align`, which is one number or has an entry for each too. That of the
    `scratch` bytes that a call brings must be a multiple of the device's.
    """

    def __init__(
        self, job: Job, strides: Sequence[tuple[int, ...]], device: Device, align: Align = 1
    ) -> None:
        specs = [*job.inputs, *job.outputs]
        aligns, buffers = each_alignment(align, len(specs), device.align), {}
        for slot, (spec, steps) in enumerate(zip(specs, strides, strict=True)):
            ref = BufferRef(FIRST_ARRAY + slot, align=aligns[slot])
            buffers[spec.name] = Buffer(ref, Layout(spec.shape, steps, spec.dtype))
        lead = buffers.get("dx") or buffers[specs[0].name]
        program = Program(device, lead.layout.order)
        if all(0 not in spec.shape for spec in job.outputs):
            lower(job, program, buffers)
        self.steps = [launch for step in program.steps for launch in step.launches]
        self.device = device
        workspace = max([step.kernel.workspace for step in self.steps], default=0)
        self.scratch = program.scratch + workspace
        self.table = Table(
            count=len(self.steps),
            frame_words=launches.ARRAYS + len(specs),
            scratch=self.scratch,
            workspace=program.scratch,
        )
        self.is_long = False
        """Whether a call takes so long that Python must run it in bursts, to hear Ctrl-C."""
        self._address = ctypes.addressof(self.table)
        self._pack = struct.Struct(f"ddQ8x{len(specs)}Q").pack
        self._is_final = self._is_threaded = False
        # Every array of launches that the table has had: another thread may still be in one.
        self._launches: list[ctypes.Array[Launch]] = []

    def compile(self, allowed: float = FIRST_SHAPES, windows: float = math.inf) -> None:
        """Fill the table. A kernel is generic if its layer has `allowed` specialised ones.

        It is one for any window, where it can be, if its reduction has so many other `windows`.
        """
        with GENERATING:
            device = self.device
            compiled = [_launch(step, device, allowed, windows) for step in self.steps]
            ready, special = [each for each, _ in compiled], [each for _, each in compiled]
            self._enter = launches.entry_from_python()
            self.is_long = any(launch.burst for launch in ready)
            self._is_threaded = not device.target.is_gpu and any(n.threads > 1 for n in ready)
            self._launches.append((Launch * len(ready))(*ready))
            launches.install(self.table, self._launches[-1])
            self._is_final = all(special) or allowed >= HOT_SHAPES
            self.table.hot_calls = NEVER if self._is_final else self.table.calls + HOT_CALLS

    def prepare(self, stream: int = 0) -> Table:
        """The table, compiled if it is new, and specialised if it has become hot."""
        table = self.table
        if not table.hot_calls:
            self.compile(windows=FIRST_WINDOWS)
        elif table.calls >= table.hot_calls:
            if self.device.may_load(stream):
                self.compile(HOT_SHAPES)
            else:
                table.hot_calls = table.calls + HOT_CALLS
        if self._is_threaded:
            threads.prepare()
        return table

    def run(
        self,
        addresses: Sequence[int],
        scratch: int = 0,
        stream: int = 0,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        if not self._is_final and self.table.calls >= self.table.hot_calls:
            self.prepare(stream)
        frame = self._pack(alpha, beta, scratch, *addresses)
        queue = threads.prepare() if self._is_threaded else stream
        if self.is_long:
            self.table.calls += 1
            for burst in self._bursts(max(queue, 1)):
                self._enter(ctypes.addressof(burst), frame, queue)
        elif status := self._enter(self._address, frame, queue):
            raise self.device.error(status)

    def _bursts(self, thread_count: int) -> Iterator[Table]:
        """Tables that each do a part of one launch on a CPU."""
        for launch in self._launches[-1]:
            units = launch.burst * thread_count or launch.end
            part, table = Launch.from_buffer_copy(launch), Table.from_buffer_copy(self.table)
            table.launches, table.count = ctypes.addressof(part), 1
            for first in range(0, launch.end, units):
                part.first, part.end = first, min(first + units, launch.end)
                yield table

    def __str__(self) -> str:
        lines = [f"pass {number}: {step}" for number, step in enumerate(self.steps, 1)]
        return "\n".join([*lines, f"scratch: {self.scratch} bytes"])
