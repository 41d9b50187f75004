"""The engine "poolkit": our own plans."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from poolkit._arrays import device_at
from poolkit._arrays.numpy import ADAPTER as NUMPY
from poolkit._cuda.driver import DriverError
from poolkit._plan import Plan
from poolkit._problem.dtypes import UINT8
from poolkit._problem.layout import alignment, dense

from . import _gpu
from ._engine import Engine, Launch, Request
from ._enums import Status
from ._errors import CudnnError


class _Plans:
    """A request's plan for each alignment of its addresses."""

    def __init__(self, request: Request, gpu: int | None) -> None:
        self._job, self._gpu, self._device = request.job, gpu, device_at(gpu)
        self._align = self._device.align
        self._adapter = NUMPY if gpu is None else request.adapter
        names = [spec.name for spec in (*self._job.inputs, *self._job.outputs)]
        self._strides = [request.layouts[name].strides for name in names]
        self._pick = operator.itemgetter(*map(list(request.layouts).index, names))
        self._plans: dict[int, tuple[Plan, Callable[[], Any] | None]] = {}

    def _plan(self, align: int) -> tuple[Plan, Callable[[], Any] | None]:
        plan = Plan(self._job, self._strides, self._device, align)
        scratch = dense((plan.scratch,), (0,), UINT8)
        allocate = self._adapter.allocator(scratch, self._gpu) if self._adapter else None
        return self._plans.setdefault(align, (plan, allocate))

    def launch(self, given: list[int], stream: int, alpha: float, beta: float) -> None:
        addresses, adapter, gpu = self._pick(given), self._adapter, self._gpu
        align = alignment(addresses, self._align)
        plan, allocate = self._plans.get(align) or self._plan(align)
        try:
            if not plan.scratch:
                plan.run(addresses, 0, stream, alpha, beta)
            # A framework's allocator orders reuse on its current stream only.
            elif adapter and allocate and (gpu is None or stream == adapter.stream(gpu)):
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
        return _Plans(request, self.gpu).launch


own_engine = functools.cache(_OwnEngine)
"""Handles on one device share an engine, and so its plans."""
