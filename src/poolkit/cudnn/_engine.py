"""What an engine is given once a call has been checked, and what it gives back."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from poolkit._arrays import Adapter
from poolkit._problem.bounded_cache import BoundedCache
from poolkit._problem.jobs import Job
from poolkit._problem.layout import Layout

Launch = Callable[[list[int], int, float, float], None]
"""Takes the tensors' addresses, a stream, alpha and beta."""


class Request(NamedTuple):
    """A checked call, for an engine to prepare.

    fields: the pooling or activation descriptor's.
    layouts: the tensors by name, in the order of their addresses. The last is the output.
    adapter: that of the first tensor that is an array, if any is.
    """

    fields: Any
    job: Job
    layouts: dict[str, Layout]
    adapter: Adapter | None

    @property
    def operands(self) -> list[int]:
        """Where the job's inputs and outputs are among the tensors."""
        names = list(self.layouts)
        return [names.index(spec.name) for spec in (*self.job.inputs, *self.job.outputs)]


class Engine:
    """Runs requests on one device. `calls` keeps those that have been checked and prepared."""

    name: str

    def __init__(self, gpu: int | None) -> None:
        self.gpu = gpu
        self.calls: BoundedCache[Hashable, Any] = BoundedCache(1024)

    def prepare(self, request: Request) -> Launch:
        raise NotImplementedError

    def close(self) -> None:
        """Release what belongs to one handle alone."""
