"""Runs a script in a new interpreter, so that a crash or a hang fails only its own test."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import numpy, poolkit

def check(window=2, rows=2):
    x = numpy.random.default_rng(window).random((rows, 256 * window), "float32")
    assert (poolkit.max_pool(x, window, axes=1) == x.reshape(rows, -1, window).max(2)).all()

def check_on_threads():
    poolkit.set_num_threads(3)
    check(rows=4096)
"""


def start(folder, code, **environment):
    """The script may call `check`, which pools with a kernel for each window."""
    script = folder / f"script{len(list(folder.glob('script*')))}.py"
    script.write_text(PRELUDE + textwrap.dedent(code))
    return subprocess.Popen(
        [sys.executable, script],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    """What it printed."""
    with process:
        try:
            output = process.communicate(timeout=180)[0]
        finally:
            process.kill()
    assert process.returncode == status, output
    return output.strip()


def run(folder, code, **environment):
    return finish(start(folder, code, **environment))
