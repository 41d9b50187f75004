"""One pass of a plan."""

from poolkit._stencil.stencil import Stencil
from poolkit._tiles.device import Device, Kernel, first_fit


class Step:
    """The first schedule that accepts a stencil, its kernel, and why those before declined."""

    def __init__(self, stencil: Stencil, device: Device) -> None:
        self.schedule, kernel, self.declined = first_fit(device.schedules, stencil, device.hardware)
        self.kernel: Kernel = kernel.finalised()

    def __str__(self) -> str:
        stencil = self.kernel.stencil
        sources, targets = (
            " x ".join(str(getattr(dim, side)) for dim in stencil.dims)
            for side in ("sources", "targets")
        )
        lines = [f"{self.schedule} ({sources} -> {targets})"]
        lines += [f"  {name} declined: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)
