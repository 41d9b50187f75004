"""The check that unpooling's indices are in range."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from poolkit._problem.unpool import Unpool

from ._memory import extremes


class IndexCheck(NamedTuple):
    """Under `torch_rules` -1 is out of range, and the error is of PyTorch's type."""

    job: Unpool
    torch_rules: bool

    @staticmethod
    def of(job: Unpool, y: Tensor, wanted: bool | None, torch_rules: bool) -> "IndexCheck | None":
        """By default only a CPU checks."""
        checks = y.numel() and (y.is_cpu if wanted is None else wanted)
        return IndexCheck(job, torch_rules) if checks else None

    @property
    def allowed(self) -> range:
        return range(0 if self.torch_rules else -1, math.prod(self.job.sizes))

    def __call__(self, indices: Tensor) -> None:
        # A graph that is being captured cannot wait for the device.
        if indices.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        if not self.torch_rules:
            self.job.check_indices(extremes(indices))
            return
        for index in extremes(indices):
            if index not in self.allowed:
                raise RuntimeError(
                    f"indices holds {index}, but for output_size {self.job.sizes} "
                    f"each must be from 0 to {self.allowed[-1]}"
                )
