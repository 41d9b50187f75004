"""The builder, and whole programs that are linked to its libraries."""

import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.library import PROGRAMS, compile_c, linked, prototypes, run_program

from poolkit.__main__ import main
from poolkit._library import builder, planner
from poolkit.cudnn import api

EXAMPLE = Path(__file__).parents[2] / "examples/library/pool.c"

POOLKITS = ["0:8", "0:3", "0:0.75", "0:6", "0:1.5"]
CUDNNS = ["0:42"] * 4 + ["2002:42"] * 4


@pytest.fixture(scope="module")
def example(folder, tmp_path_factory):
    return compile_c(tmp_path_factory.mktemp("example") / "pool", EXAMPLE, *linked(folder))


def test_the_c_example_needs_no_settings_and_ignores_pythons(example):
    output, errors = run_program(example, PYTHONHOME="/nowhere", PYTHONPATH="/nowhere")
    assert (output, errors) == ("y = 5 8\ndx = 0 10 0 0 0 0 20 0\n", "")


@pytest.mark.skipif(not (shutil.which("pkg-config") and shutil.which("c++")), reason="no such tool")
def test_cpp_links_with_the_flags_of_pkg_config(folder, tmp_path):
    command = shutil.which("pkg-config"), "--cflags", "--libs", "poolkit_cudnn"
    flags, _ = run_program(*command, PKG_CONFIG_PATH=folder / "lib/pkgconfig")
    program = compile_c(tmp_path / "pool", "-xc++", EXAMPLE, *shlex.split(flags), compiler="c++")
    assert run_program(program)[0].startswith("y = 5 8\n")


def test_the_header_agrees_with_nvidias(folder, tmp_path):
    """Our prototypes are declared again after theirs, so the compiler refuses any that differs."""
    wheels = [each for each in importlib.metadata.distributions() if "nvidia-cudnn-cu" in each.name]
    if not wheels:
        pytest.skip("no wheel of NVIDIA's cuDNN")
    (tmp_path / "cuda_runtime_api.h").write_text(
        "#pragma once\n#include <stddef.h>\n"
        "typedef void *cudaStream_t, *cudaGraph_t; typedef int libraryPropertyType;\n"
    )
    for name in "cuda_runtime.h", "library_types.h", "driver_types.h":
        (tmp_path / name).write_text("#include <cuda_runtime_api.h>\n")
    constants = [name for name in api.__all__ if name.startswith("CUDNN_")]
    # NVIDIA's header has dropped one old alias, and may be of another release.
    constants.remove("CUDNN_STATUS_RUNTIME_PREREQUISITE_MISSING")
    constants.remove("CUDNN_VERSION")
    lines = ["#include <cudnn.h>"]
    lines += [f'_Static_assert({name} == {getattr(api, name)}, "");' for name in constants]
    for name, (result, parameters) in prototypes(builder.header()).items():
        lines.append(f"{result} cudnn{name}({', '.join(parameters) or 'void'});")
    assert len(lines) > 130
    (tmp_path / "both.c").write_text("\n".join(lines))
    includes = f"-I{tmp_path}", f"-I{wheels[0].locate_file('nvidia/cudnn/include')}"
    flags = "-c", "-Wno-deprecated-declarations", "-Wno-array-parameter"
    compile_c(tmp_path / "both.o", *flags, *includes, tmp_path / "both.c")


def test_a_host_keeps_its_signals_locale_and_environment(folder, tmp_path):
    host = compile_c(tmp_path / "host", PROGRAMS / "plain_host.c", *linked(folder), "-ldl")
    assert run_program(host, LANG="C.UTF-8") == ("undisturbed\n", "")


def test_a_host_keeps_its_own_python(folder, tmp_path):
    python = builder._libpython()
    flags = *linked(folder), python, f"-Wl,-rpath,{python.parent}"
    host = compile_c(tmp_path / "host", PROGRAMS / "python_host.c", *flags)
    before, after = run_program(host, PYTHONHOME=sys.base_prefix)[0].splitlines()
    assert "must be running" in before and "has ended" in after


def test_a_python_that_is_gone_is_a_status(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "_libpython", lambda: tmp_path / "gone.so")
    monkeypatch.setenv("CC", "cc")
    builder.build(tmp_path)
    with pytest.raises(AssertionError, match="PREREQUISITE_MISSING: Python could not be loaded"):
        run_program(compile_c(tmp_path / "pool", EXAMPLE, *linked(tmp_path)))


def test_a_library_of_another_version_is_refused():
    with pytest.raises(RuntimeError, match="build-library` again"):
        planner.connect(0, "another")


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-cc", "no C compiler"), ("false", "could not compile")]
)
def test_the_builder_says_what_is_wrong(folder, tmp_path, monkeypatch, capsys, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(SystemExit):
        main(["build-library", str(tmp_path)])
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def cudnn_user(folder, tmp_path_factory):
    """A program, beside the same as a plug-in. Their symbols have versions, as NVIDIA's do."""
    path = tmp_path_factory.mktemp("stand_in")
    shared = "-shared", "-fPIC"
    stand_in = compile_c(
        path / "libcudnn.so.9",
        *(*shared, f"-I{folder}/include", PROGRAMS / "cudnn_stand_in.c"),
        "-Wl,-soname,libcudnn.so.9,--default-symver",
    )
    flags = f"-I{folder}/include", PROGRAMS / "cudnn_user.c", stand_in, f"-Wl,-rpath,{path}"
    compile_c(path / "plug_in.so", *shared, *flags)
    return compile_c(path / "user", *flags)


@pytest.fixture
def preload(folder, cudnn_user):
    """The loader takes a space in LD_PRELOAD for a separator, but not one in a folder to search."""
    search = f"{cudnn_user.parent}:{folder}/lib:{os.environ.get('LD_LIBRARY_PATH', folder)}"
    return {"LD_PRELOAD": "libpoolkit_preload.so", "LD_LIBRARY_PATH": search}


def test_the_preload_takes_what_it_can_and_passes_on_the_rest(cudnn_user, preload):
    output, errors = run_program(cudnn_user, **preload)
    assert output.split() == (POOLKITS + CUDNNS) * 2
    (line,) = errors.splitlines()
    assert line.startswith("poolkit: cuDNN gets this call") and "padding" in line


def test_the_preload_finds_a_plug_ins_cudnn_in_a_python_host(cudnn_user, preload):
    script = "import ctypes, sys; ctypes.PyDLL(sys.argv[1]).use_cudnn()"
    command = sys.executable, "-c", script, cudnn_user.with_name("plug_in.so")
    output, _ = run_program(*command, PYTHONPATH=os.pathsep.join(sys.path), **preload)
    assert output.split() == (POOLKITS + CUDNNS) * 2


def test_the_preload_leaves_another_version_alone(cudnn_user, preload):
    output, errors = run_program(cudnn_user, OLD_CUDNN="1", **preload)
    assert output.split() == (["0:42"] * 5 + CUDNNS) * 2 and "not version 9" in errors


def test_the_preload_loads_nothing_in_a_program_that_never_pools(preload):
    maps, errors = run_program(shutil.which("cat"), "/proc/self/maps", **preload)
    assert "libpoolkit_preload" in maps and not errors
    assert not any(name in maps for name in ("libpython", "libcuda", "libcudnn"))


@pytest.fixture(scope="module")
def stand_in_driver(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("driver")
    compile_c(path / "libcuda.so.1", "-shared", "-fPIC", PROGRAMS / "driver_stand_in.c")
    return {"LD_LIBRARY_PATH": f"{path}:{os.environ.get('LD_LIBRARY_PATH', path)}"}


def test_a_gpus_contexts_streams_and_scratch(folder, stand_in_driver):
    command = sys.executable, PROGRAMS / "on_stand_in_driver.py", folder
    output, _ = run_program(*command, PYTHONPATH=os.pathsep.join(sys.path), **stand_in_driver)
    assert output == "done\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"DRIVER_STATUS": "803"}, "driver did not start: STAND_IN_ERROR"),
        ({"DRIVER_STATUS": "100", "POOLKIT_DEVICE": "cuda"}, "there is no GPU"),
    ],
)
def test_a_gpu_that_fails_is_not_replaced_by_the_cpu(example, stand_in_driver, settings, message):
    done = subprocess.run(example, env=stand_in_driver | settings, capture_output=True, text=True)
    assert done.returncode == 1 and "NOT_INITIALIZED" in done.stderr and message in done.stderr
