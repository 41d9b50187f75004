"""Runs every example of the manual. A page's blocks share a namespace, in a process of its own."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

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
