import os
import shutil
import tempfile

import pytest


def pytest_configure(config):
    # Workers inherit the folder, and so share their kernels.
    if "POOLKIT_CACHE_DIR" not in os.environ:
        folder = os.environ["POOLKIT_CACHE_DIR"] = tempfile.mkdtemp(prefix="poolkit-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collection_modifyitems(items):
    # These take minutes each, and at the end would leave the other workers idle.
    items.sort(key=lambda item: item.path.name != "test_opinfo.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from poolkit._gpu.runtime import driver

        if not driver.device_count():
            pytest.skip("no GPU")
