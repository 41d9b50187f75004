"""What is not installed, or not asked for."""

import enum
import subprocess
import sys
from types import SimpleNamespace

import pytest
from robustness.scripts import run

from poolkit._gpu.runtime import driver
from poolkit._gpu.targets import target_for


def test_pooling_a_numpy_array_imports_no_framework(tmp_path):
    code = "import sys; check_on_threads(); print(*{name.split('.')[0] for name in sys.modules})"
    imported = set(run(tmp_path, code).split())
    optional = {"torch", "jax", "cupy", "cuda", "dask", "onnx", "ml_dtypes", "scipy", "matplotlib"}
    optional |= {"xarray", "pandas"}
    assert "llvmlite" in imported and not imported & optional


def test_the_code_generator_waits_for_the_first_call():
    code = "import sys, poolkit; sys.exit('llvmlite' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("extra", ["torch", "onnx"])
def test_a_front_without_its_framework_names_it(tmp_path, extra):
    code = f"""
    import sys

    sys.modules[{extra!r}] = None
    check()
    try:
        poolkit.{extra}
    except ImportError as error:
        print(error)
    """
    assert extra in run(tmp_path, code)


def no_library(_):
    raise RuntimeError("failed to open libcuda")


def no_device(_):
    return (enum.IntEnum("CUresult", {"CUDA_ERROR_NO_DEVICE": 100})(100),)


@pytest.mark.parametrize(
    ("start", "error", "advice"),
    [
        (None, ImportError, "'cuda' extra"),
        (no_library, RuntimeError, "no NVIDIA driver.*install"),
        (no_device, RuntimeError, "CUDA_ERROR_NO_DEVICE.*nvidia-smi"),
    ],
)
def test_without_a_working_driver_the_error_says_what_to_do(monkeypatch, start, error, advice):
    package = start and SimpleNamespace(driver=SimpleNamespace(cuInit=start))
    monkeypatch.setitem(sys.modules, "cuda.bindings", package)
    with pytest.raises(error, match=advice):
        driver.bindings.__wrapped__()


def test_an_old_gpu_is_told_what_is_needed():
    with pytest.raises(RuntimeError, match=r"capability 7\.0, but poolkit needs 7\.5"):
        target_for(70)
