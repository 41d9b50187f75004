"""`python -m poolkit build-library`: writes the header, the two libraries and a pkg-config file."""

import os
import shlex
import shutil
import string
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import poolkit
from poolkit.cudnn import _enums, api

from . import records
from .records import SOURCES

_ENUMS = {
    "cudnnStatus_t": _enums.Status,
    "cudnnDataType_t": _enums.DataType,
    "cudnnTensorFormat_t": _enums.TensorFormat,
    "cudnnPoolingMode_t": _enums.PoolingMode,
    "cudnnNanPropagation_t": _enums.NanPropagation,
    "cudnnActivationMode_t": _enums.ActivationMode,
}

_SHARED = "reason.c", "python.c", "driver.c", "run.c"
_LIBRARIES = {
    "libpoolkit_cudnn.so": (*_SHARED, "objects.c", "handles.c", "descriptors.c", "calls.c"),
    "libpoolkit_preload.so": (*_SHARED, "preload.c"),
}

# A library is never unloaded, since Python and its threads outlive any one user of it.
_FLAGS = "-std=gnu11 -O2 -Wall -Wextra -shared -fPIC -fvisibility=hidden -pthread -Wl,-z,nodelete"

_PKG_CONFIG = """\
prefix={prefix}

Name: poolkit_cudnn
Description: cuDNN's pooling and activations, on a CPU or an NVIDIA GPU
Version: {version}
Cflags: -I${{prefix}}/include
Libs: -L${{prefix}}/lib -Wl,-rpath,${{prefix}}/lib -lpoolkit_cudnn
"""


def header() -> str:
    """The text of `cudnn.h`, with the names and numbers of `poolkit.cudnn`."""
    enums = []
    for type_name, kind in _ENUMS.items():
        members = [f"    {name} = {number}" for name, number in _enums.constants(kind).items()]
        enums.append("typedef enum {\n" + ",\n".join(members) + f"\n}} {type_name};")
    version = api.CUDNN_VERSION
    return string.Template((SOURCES / "cudnn.h.in").read_text()).substitute(
        enums="\n\n".join(enums),
        version=version,
        major=version // 10000,
        minor=version // 100 % 100,
        patch=version % 100,
        dim_max=api.CUDNN_DIM_MAX,
    )


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    program = shutil.which(command[0])
    if not program:
        raise FileNotFoundError(
            f"there is no C compiler named {command[0]!r}: install GCC or Clang, or name one in CC"
        )
    return [os.path.abspath(program), *command[1:]]


def _libpython() -> Path:
    """This Python as a shared library. A statically linked Python usually has one beside it."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folders = [
        sysconfig.get_config_var("LIBDIR"),
        f"{sys.base_prefix}/lib",
        f"{sys.base_prefix}/lib/{sysconfig.get_config_var('MULTIARCH')}",
        *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")),
    ]
    for folder in folders:
        if Path(folder, name).is_file():
            return Path(folder, name).resolve()
    raise FileNotFoundError(
        f"the C library needs {name}, but it is not in {', '.join(folders)}: install it (Debian "
        f"and Ubuntu call it {name.removesuffix('.so.1.0')}), or add its folder to LD_LIBRARY_PATH"
    )


def _paths() -> list[str]:
    """Where this Python finds packages. Of the working directory, only poolkit itself counts."""
    paths = [os.path.abspath(path) for path in sys.path]
    home = str(Path(poolkit.__file__).absolute().parents[1])
    return [path for path in dict.fromkeys([*paths, home]) if path != os.getcwd() or path == home]


def _settings() -> str:
    """The text of `settings.h`. Strings are written as numbers, so none can be read as code."""
    strings = {
        "PYTHON_PROGRAM": sys.executable,
        "PYTHON_LIBRARY": str(_libpython()),
        "BOOTSTRAP": Path(__file__).with_name("bootstrap.py").read_text(),
        "SETTINGS": "\n".join([records.fingerprint(), sys.implementation.cache_tag, *_paths()]),
    }
    lines = []
    for name, text in strings.items():
        escaped = "".join(f"\\{byte:03o}" for byte in os.fsencode(text))
        lines.append(f'#define {name} "{escaped}"\n')
    return "".join(lines)


def build(folder: Path) -> list[Path]:
    """The files that it wrote. A failed build changes none, nor a library that is in use."""
    if sys.platform != "linux":
        raise OSError(f"the C library needs Linux, but this is {sys.platform}")
    compiler, settings, folder = _compiler(), _settings(), folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        work = Path(name)
        (work / "cudnn.h").write_text(header())
        (work / "records.h").write_text(records.declarations())
        (work / "settings.h").write_text(settings)
        prefix = str(folder).replace(" ", "\\ ")
        pkg_config = _PKG_CONFIG.format(prefix=prefix, version=poolkit.__version__)
        (work / "poolkit_cudnn.pc").write_text(pkg_config)
        for library, sources in _LIBRARIES.items():
            flags = [*_FLAGS.split(), "-I.", f"-Wl,-soname,{library}", "-o", library]
            command = [*compiler, *flags, *(str(SOURCES / each) for each in sources), "-ldl"]
            if subprocess.run(command, cwd=work).returncode:
                raise OSError(f"{compiler[0]} could not compile {library}")
        written = [
            folder / "include/cudnn.h",
            *(folder / "lib" / library for library in _LIBRARIES),
            folder / "lib/pkgconfig/poolkit_cudnn.pc",
        ]
        for path in written:
            path.parent.mkdir(parents=True, exist_ok=True)
            (work / path.name).replace(path)
    return written
