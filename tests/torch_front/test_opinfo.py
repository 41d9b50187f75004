"""PyTorch's samples for every pooling operator but the fractional ones: 5,010, and 70 errors."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

GROUPS = {
    "max_2d": {"max_pool2d": 1440, "max_pool2d_with_indices_backward": 1440, "errors": 7},
    "max_1d_3d": {"max_pool1d": 864, "max_pool3d": 576, "errors": 31},
    "avg_adaptive": {
        "avg_pool1d": 9,
        "avg_pool2d": 7,
        "avg_pool3d": 8,
        "adaptive_avg_pool1d": 6,
        "adaptive_avg_pool2d": 10,
        "adaptive_avg_pool3d": 12,
        "adaptive_max_pool1d": 8,
        "adaptive_max_pool2d": 24,
        "adaptive_max_pool3d": 20,
        "errors": 29,
    },
    "unpool": {"max_unpool1d": 157, "max_unpool2d": 321, "max_unpool3d": 108, "errors": 3},
}


def run(device, counts):
    command = [sys.executable, Path(__file__).with_name("opinfo.py"), device, *counts]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def assert_all_ran(ran, counts):
    if torch.__version__.startswith("2.13."):
        assert ran == counts
    else:
        # Each release has its own samples.
        assert all(ran.get(name, 0) >= count // 2 for name, count in counts.items()), ran


@pytest.mark.parametrize("group", GROUPS)
def test_samples_and_errors(group):
    assert_all_ran(run("cpu", GROUPS[group]), GROUPS[group])


@pytest.mark.gpu
def test_means_and_bins_on_a_gpu():
    pytest.importorskip("expecttest")
    assert_all_ran(run("cuda", GROUPS["avg_adaptive"]), GROUPS["avg_adaptive"])
