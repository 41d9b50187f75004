"""PyTorch's samples for every pooling operator but the fractional ones: 5,010, and 70 errors.

They are run through poolkit's functions, and through PyTorch's own under `enable`.
"""

import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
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
# How many samples run poolkit's kernels under `enable`. The others are empty, or means of a plane.
TAKEN = {"max_2d": 2880, "max_1d_3d": 1440, "avg_adaptive": 96, "unpool": 586}


def counts_of(group):
    return Counter(GROUPS[group], taken=TAKEN[group])


def run(device, ways, counts, share="0/1"):
    command = [sys.executable, Path(__file__).with_name("opinfo.py"), device, ways, share, *counts]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Counter(json.loads(done.stdout.splitlines()[-1]))


def assert_all_ran(ran, counts):
    if torch.__version__.startswith("2.13."):
        assert ran == counts
    else:
        # Each release has its own samples.
        assert all(ran.get(name, 0) >= count // 2 for name, count in counts.items()), ran


@pytest.mark.parametrize("group", GROUPS)
def test_samples_and_errors(group):
    assert_all_ran(run("cpu", "functional,enable", GROUPS[group]), counts_of(group))


@pytest.mark.gpu
def test_means_and_bins_on_a_gpu():
    pytest.importorskip("expecttest")
    assert_all_ran(run("cuda", "functional", GROUPS["avg_adaptive"]), GROUPS["avg_adaptive"])


@pytest.mark.gpu
def test_enable_on_a_gpu():
    pytest.importorskip("expecttest")
    counts, parts = sum(map(counts_of, GROUPS), Counter()), 16
    with ThreadPoolExecutor(parts) as pool:
        shares = [pool.submit(run, "cuda", "enable", counts, f"{n}/{parts}") for n in range(parts)]
    failures = {str(share.exception())[-1500:] for share in shares if share.exception()}
    assert not failures, "\n".join(failures)
    assert_all_ran(sum((share.result() for share in shares), Counter()), counts)
