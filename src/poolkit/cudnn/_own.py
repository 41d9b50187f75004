"""The engine "poolkit": our own plans."""

import functools
import operator

from poolkit._arrays.numpy import ADAPTER as NUMPY
from poolkit._engine import Plans
from poolkit._gpu.runtime.driver import DriverError
from poolkit._plans import device_at
from poolkit._problem.layout import alignment

from . import _gpu
from ._engine import Engine, Launch, Request
from ._enums import Status
from ._errors import CudnnError


class _Launcher:
    def __init__(self, request: Request, gpu: int | None) -> None:
        job, self._gpu, self._align = request.job, gpu, device_at(gpu).align
        self._adapter = NUMPY if gpu is None else request.adapter
        self._pick = operator.itemgetter(*request.operands)
        layouts = self._pick(list(request.layouts.values()))
        # Bare addresses on a GPU have no framework to allocate for them, and NumPy is never asked.
        self._plans = Plans(job, layouts, self._adapter or NUMPY, gpu)

    def launch(self, given: list[int], stream: int, alpha: float, beta: float) -> None:
        addresses, adapter, gpu = self._pick(given), self._adapter, self._gpu
        plan, allocate = self._plans[alignment(addresses, self._align)]
        try:
            if not plan.scratch:
                plan.run(addresses, 0, stream, alpha, beta)
            # A framework's allocator orders reuse on its current stream only.
            elif adapter and (gpu is None or stream == adapter.stream(gpu)):
                array = allocate()
                plan.run(addresses, adapter.address(array), stream, alpha, beta)
            else:
                assert gpu is not None
                with _gpu.scratch(gpu, plan.scratch, stream) as scratch:
                    plan.run(addresses, scratch, stream, alpha, beta)
        except DriverError as error:
            raise CudnnError(Status.EXECUTION_FAILED, str(error)) from None


class _OwnEngine(Engine):
    name = "poolkit"

    def prepare(self, request: Request) -> Launch:
        return _Launcher(request, self.gpu).launch


own_engine = functools.cache(_OwnEngine)
"""Handles on one device share an engine, and so its plans."""
