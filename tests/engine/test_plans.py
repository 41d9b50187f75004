"""What plans promise beside their results."""

import math

import pytest
from support.twin import twin

import poolkit
from poolkit._cpu.device import host
from poolkit._plan import Plan
from poolkit._problem.dtypes import FLOAT32
from poolkit._problem.layout import dense


def plan(pool, shape, device):
    job = pool._forward(shape, FLOAT32)
    specs = [*job.inputs, *job.outputs]
    strides = [dense(spec.shape, range(len(shape)), spec.dtype).strides for spec in specs]
    return Plan(job, strides, device, 16)


@pytest.mark.parametrize("device", [host, twin])
@pytest.mark.parametrize(
    ("kind", "options", "state_bytes"),
    [("max", {}, 4), ("avg", {}, 4), ("max", {"return_indices": True}, 12)],
)
@pytest.mark.parametrize("shape", [(2000, 2000), (200, 200, 200)])
def test_scratch_is_one_state_an_element(device, kind, options, state_bytes, shape):
    pool = poolkit.Pool(kind, (101,) * len(shape), 1, "same", **options)
    threads_own = 8 << 20 if device is host else 0
    allowed = state_bytes * math.prod(shape) + threads_own
    assert 0 < plan(pool, shape, device()).scratch <= allowed


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_one_large_plane_is_shared_out(kind):
    pool = poolkit.Pool(kind, output_size=1)
    assert plan(pool, (4096, 4096), host()).steps[0].kernel.units >= 64
    assert plan(pool, (4096, 4096), twin()).steps[0].kernel.blocks >= 4
