"""One pass of a plan, or one chain of passes, with its kernel."""

import copy
import re
import textwrap

from poolkit._gpu.kernel import GpuKernel
from poolkit._problem.lock import GENERATING
from poolkit._stencil.parameters import abstract
from poolkit._stencil.stencil import Stencil
from poolkit._stencil.wrapper import Wrapper
from poolkit._tiles.device import Device, Kernel, first_fit


class Step:
    """The first schedule that accepts a stencil, its kernel, and why those before it declined."""

    def __init__(self, stencil: Stencil, device: Device) -> None:
        schedules = device.whole_window_schedules if stencil.rule.whole_window else device.schedules
        self.schedule, kernel, self.declined = first_fit(schedules, stencil, device.hardware)
        self.kernel: Kernel = kernel.finalised()

    @property
    def launches(self) -> list["Step"]:
        """A step for each launch that the pass takes, which on a GPU may be several."""
        if not isinstance(self.kernel, GpuKernel):
            return [self]
        steps = []
        for number, kernel in enumerate(self.kernel.launches):
            steps.append(copy.copy(self))
            steps[-1].kernel, steps[-1].declined = kernel, {} if number else self.declined
        return steps

    @property
    def rule_name(self) -> str:
        """The rule's class in lower case, as "max_backward" or "partial_sum"."""
        rule = self.kernel.stencil.rule
        name = type(rule).__name__
        while isinstance(rule, Wrapper):
            rule = rule.rule
            name += type(rule).__name__
        return "_".join(re.findall("[A-Z][a-z]*", name)).lower()

    @property
    def label(self) -> str:
        """What the kernel's symbol says of it."""
        return f"{self.schedule}_{self.rule_name}"

    def code(self, device: Device, language: str) -> str:
        """The specialised kernel, in "llvm" or "asm"."""
        with GENERATING:
            return device.code(f"poolkit_{self.label}", abstract(self.kernel, True)[0], language)

    def __str__(self) -> str:
        dims = self.kernel.stencil.dims
        sources = " x ".join(str(dim.sources) for dim in dims)
        targets = " x ".join(str(dim.targets) for dim in dims)
        head = f"{self.schedule} ({sources} -> {targets}), rule {self.rule_name}"
        return f"{head}\n{textwrap.indent(self.kernel.summary, '  ')}"


class ChainStep(Step):
    """Several passes that one schedule has taken into one kernel."""

    def __init__(self, schedule: str, kernel: Kernel) -> None:
        self.schedule, self.kernel, self.declined = schedule, kernel.finalised(), {}
