"""What poolkit finds on this machine."""

import platform
import re
from importlib import metadata
from pathlib import Path

import poolkit
from poolkit._cpu.targets import runnable
from poolkit._gpu.runtime import driver
from poolkit._ir import cache

_PACKAGES = re.compile(
    r"numpy|llvmlite|cuda.bindings|torch|jax|dask|cupy.*|onnx|onnxruntime|openvino|opencv.*|scipy"
    r"|scikit.image|nvidia.cudnn.cu\d+"
)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return model[1] if model else platform.processor() or platform.machine()


def _gpus() -> dict[str, str]:
    try:
        count = driver.call("cuDeviceGetCount")
    except (ImportError, driver.DriverError) as error:
        return {"cuda": f"none: {error}"}
    gpus = {}
    for gpu in range(count):
        major, minor = (
            driver.attribute(gpu, f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR")
        )
        memory = driver.call("cuDeviceTotalMem", gpu) / 2**30
        gpus[f"cuda:{gpu}"] = f"{driver.device_name(gpu)}, sm_{major}{minor}, {memory:.0f} GiB"
    return gpus


def describe(gpus: bool) -> dict[str, str]:
    """Nothing in it is private, since reports are passed around."""
    versions = {found.name: found.version for found in metadata.distributions() if found.name}
    packages = [f"{n} {versions[n]}" for n in sorted(versions) if _PACKAGES.fullmatch(n.lower())]
    python = f"Python {platform.python_version()}, {platform.system()}"
    return {
        "poolkit": f"{poolkit.__version__} on {python}",
        "packages": ", ".join(packages),
        "cpu": _processor(),
        "instruction set": runnable()[0].name,
        "threads": str(poolkit.get_num_threads()),
        **(_gpus() if gpus else {}),
    }


def describe_cache() -> str:
    sizes = [path.stat().st_size for path in cache.folder().glob("poolkit_*")]
    return f"{cache.folder()}, {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB"
