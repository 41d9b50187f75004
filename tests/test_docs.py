"""Runs every example of the manual. A page's blocks share a namespace, in a process of its own."""

import re
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import numpy
import pytest

from poolkit import Pool
from poolkit._cpu.device import Cpu
from poolkit._cpu.schedules import SCHEDULES as CPU_SCHEDULES
from poolkit._gpu.schedules import SCHEDULES as GPU_SCHEDULES
from poolkit._native.host import NEON
from poolkit._plan import Plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()

BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
NOT_RUN = re.compile(r"# not run: \S")
RAN = "<the block ran>"


def blocks(text):
    """Each with the number of lines before it."""
    found = BLOCK.finditer(text)
    return [(text.count("\n", 0, block.start(2)), textwrap.dedent(block[2])) for block in found]


def run_page(page, folder):
    """How many blocks ran to their end. The script's line numbers are the page's."""
    lines = []
    for start, code in blocks(page.read_text()):
        compile(code, page.name, "exec")
        if not NOT_RUN.match(code):
            lines += [""] * (start - len(lines)) + code.splitlines() + [f"print({RAN!r})"]
    script = folder / f"page_{page.stem}.py"
    script.write_text("\n".join(lines))
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.count(RAN)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_runs(page, tmp_path):
    text = page.read_text()
    fences = len(re.findall(r"(```|~~~) *py", text, re.IGNORECASE))
    excused = len(re.findall(r"```python\n *# not run: \S", text))
    assert run_page(page, tmp_path) == fences - excused


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_headings_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w/.-]*)#([^)\s]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def first_column(heading):
    """The names in the first column of the architecture's table with that heading."""
    table = ARCHITECTURE.partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    cells = [row.split("|")[1] for row in table.splitlines()[2:]]
    return re.findall(r"`(\w+)`", " ".join(cells))


def test_the_architecture_lists_the_schedules_and_layers_in_order():
    assert first_column("CPU") == [schedule.name for schedule in CPU_SCHEDULES]
    assert first_column("GPU") == [schedule.name for schedule in GPU_SCHEDULES]
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    assert first_column("Layer") == re.findall(r"\w+", " ".join(layers))


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", ARCHITECTURE)
    homes = ROOT, ROOT / "src/poolkit", ROOT / "src/poolkit/_cpu"
    assert len(paths) >= 20
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []


def test_the_architecture_quotes_a_real_plan_and_its_code():
    x = numpy.zeros((32, 64, 112, 112), "float32")
    call, device = Pool("max", (3, 3), 2, 1)._bind(x, train=False), Cpu(NEON)
    (step,) = Plan(call.job, [layout.strides for layout in call.layouts], device).steps
    assert textwrap.indent(f"pass 1: {step}", "   ") in ARCHITECTURE

    def unnamed(code):
        return [re.sub(r"%[\w.]+", "%", line.strip()) for line in code.strip().splitlines()]

    quoted = unnamed(re.search(r"```llvm\n(.*?)```", ARCHITECTURE, re.DOTALL)[1])
    emitted = iter(unnamed(step.code(device, "llvm")))
    assert len(quoted) == 6
    assert [line for line in quoted if line not in emitted] == []  # in order, too


def test_the_manual_has_examples():
    assert sum(len(blocks(page.read_text())) for page in PAGES) >= 10


def test_blocks_share_names_and_a_false_one_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    good = "```python\na = 1\n```\n```python\n# not run: needs a GPU\na = 2\n```\n"
    page.write_text(good + "- item\n  ```python\n  assert a == 1\n  ```\n")
    assert run_page(page, tmp_path) == 2
    page.write_text(good + "```python\nassert a == 2\n```\n")
    with pytest.raises(AssertionError, match="line 9"):
        run_page(page, tmp_path)
