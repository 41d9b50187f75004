"""Code for every target compiles, and calls no library."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from support import cases
from support.checks import Bench

from poolkit._cpu.device import Cpu
from poolkit._cpu.targets import TARGETS
from poolkit._gpu.device import Gpu
from poolkit._gpu.kernel import Chip
from poolkit._gpu.ptx import ptx
from poolkit._gpu.schedules.direct import DirectKernel
from poolkit._gpu.targets import GENERATIONS, target_for
from poolkit._ir import compiler
from poolkit._native import linker
from poolkit._native.function import source
from poolkit._native.host import for_system
from poolkit._plan import Plan
from poolkit._problem.axis import padded_windows
from poolkit._problem.dtypes import BOOL, DTYPES, FLOAT32, UINT8
from poolkit._problem.jobs import Forward, Indices
from poolkit._problem.layout import dense
from poolkit._problem.problem import Problem, Reduction
from poolkit._stencil.parameters import abstract
from poolkit._tiles.splits import Split


def templates(device, drawn):
    for case in drawn:
        for step in Bench(case, device).steps():
            yield abstract(step.kernel, specialise=case.seed % 2 == 0)[0]


def every_kind_and_dtype():
    pairs = [(kind, dtype) for kind in ("max", "avg", "lp") for dtype in DTYPES.values()]
    return [cases.draw(seed, *pair) for seed, pair in enumerate(pairs)]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_cpu_code_has_no_undefined_symbol(target):
    count = 0
    for template in templates(Cpu(target), every_kind_and_dtype()):
        assembly = compiler.to_assembly(template.source("kernel", target), target)
        assert not re.findall(r"^\s+(?:callq?|blr?)\s.*|^\s+(?:jmp|b)\s+[^.\s*].*", assembly, re.M)
        count += 1
    assert count > 39


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_windows_code_links_by_itself(target):
    """Its constants are its own, and a large frame needs no function of the C library."""
    target, count = for_system(target, "win32"), 0
    for template in templates(Cpu(target), every_kind_and_dtype()[::4]):
        assert linker.link(compiler.to_object(template.source("kernel", target), target))
        count += 1
    assert count > 9
    text = source(lambda f, n: f.words(n).address + f.words(4096).address, "frame", target, [])
    assert ("win64cc" in text) == (target.name != "neon")
    assert linker.link(compiler.to_object(text, target))


def test_code_that_needs_a_library_is_refused():
    text = "declare void @memcpy()\ndefine void @kernel() { call void @memcpy()\nret void }"
    with pytest.raises(RuntimeError, match="calls memcpy"):
        linker.link(compiler.to_object(text, next(iter(TARGETS))))


@pytest.mark.parametrize("generation", GENERATIONS)
def test_gpu_code_has_no_undefined_symbol_and_assembles(generation, tmp_path):
    device, count = Gpu(0, "any", target_for(generation), Chip(1, 64 << 10)), 0
    for template in templates(device, every_kind_and_dtype()[generation % 3 :: 2]):
        text = ptx(template, "kernel", device.target)
        assert not re.findall(r"\.func|\bcall\b", text) and ".maxntid 256" in text
        if shutil.which("ptxas"):
            (tmp_path / "kernel.ptx").write_text(text)
            command = ["ptxas", "-O0", f"-arch=sm_{generation}", "kernel.ptx"]
            subprocess.run(command, cwd=tmp_path, check=True)
        count += 1
    assert count > 19


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["first", "last"])
@pytest.mark.parametrize(("dtype", "channels"), [(FLOAT32, 32), (UINT8, 3)])
def test_neon_code_is_vectorised(order, dtype, channels):
    (target,) = [target for target in TARGETS if target.name == "neon"]
    axes = (padded_windows(200, 3, 2, 1, 1, 1),) * 2
    problem = Problem((2, channels, 200, 200), (2, 3), axes, Reduction("max"), dtype, dtype)
    case = replace(cases.draw(0), problem=problem, order=order, style="dense")
    template = next(templates(Cpu(target), [case]))
    assembly = compiler.to_assembly(template.source("kernel", target), target)
    assert len(re.findall(r"(?:[fu]max|fcmg[et])\s+v", assembly)) >= 8
    assert not re.findall(r"fmax\s+s\d|\{ v\d+\.b \}\[", assembly)


def test_selecting_among_bytes_does_not_abort_llvm():
    axes = padded_windows(6, 3, 1, 2, 1, 1), padded_windows(9, 3, 3)
    problem = Problem((2, 16, 6, 9), (2, 3), axes, Reduction("max"), BOOL, BOOL)
    job, target = Forward(problem, Indices("window")), target_for(90)
    strides = [dense(s.shape, (0, 2, 3, 1), s.dtype).strides for s in (*job.inputs, *job.outputs)]
    (step,) = Plan(job, strides, Gpu(0, "any", target, Chip(1, 64 << 10)), 16).steps
    kernel = DirectKernel.of(
        step.kernel.stencil, (Split(), *[Split("unrolled")] * 2, Split(lanes=4))
    )
    assert "st.global" in ptx(abstract(kernel, specialise=False)[0], "kernel", target)


def test_an_old_gpu_is_refused():
    with pytest.raises(RuntimeError, match=r"capability 7\.0, but poolkit needs 7\.5"):
        target_for(70)
