"""The benchmark's layers keep the schedules and tiles that they were timed with.

After a change that is meant, time the layers, and then write the file anew with
`PYTHONPATH=tests python tests/engine/test_pinned_plans.py`.
"""

import json
from pathlib import Path

import pytest

import poolkit
from poolkit._bench.rows import LAYOUTS, layer_rows
from poolkit._cpu.device import Cpu
from poolkit._cpu.targets import TARGETS
from poolkit._gpu.device import Gpu
from poolkit._gpu.kernel import Chip
from poolkit._gpu.targets import target_for
from poolkit._plan import Plan
from poolkit._problem.jobs import Backward, Forward
from poolkit._problem.layout import dense

PINNED = Path(__file__).parents[1] / "data" / "pinned_plans.txt"

DEVICES = {target.name: Cpu(target) for target in TARGETS if target.name.startswith("avx")}
DEVICES["h200"] = Gpu(0, "h200", target_for(90), Chip(132, 227 << 10, 132 << 17))


def plans(name):
    """A paragraph for each row of the benchmark. Scratch is left out: it follows the cores."""
    layers = json.loads((Path(poolkit.__file__).parent / "_bench/workloads.json").read_text())
    side, dtypes = ("gpu", ["float32", "bfloat16"]) if name == "h200" else ("cpu", ["float32"])
    layers = [layer | {"batch": layer["batch"][side]} for layer in layers]
    for row in layer_rows(layers, LAYOUTS, dtypes):
        problem, lines = row.problem, [f"{name} {row}"]
        jobs = {"forward": Forward(problem), "backward": Backward(problem)}
        if problem.residual == "winners":
            jobs["training"] = Forward(problem, train=True)
        for title, job in jobs.items():
            specs = *job.inputs, *job.outputs
            strides = [dense(spec.shape, row.order, spec.dtype).strides for spec in specs]
            lines += [f"{title}: {step}" for step in Plan(job, strides, DEVICES[name], 16).steps]
        yield "\n".join(lines)


@pytest.mark.parametrize(("name", "rows"), [("avx2", 29), ("avx512", 29), ("h200", 58)])
def test_the_benchmarks_layers_keep_their_plans(name, rows):
    paragraphs = PINNED.read_text().strip().split("\n\n")
    pinned = [paragraph for paragraph in paragraphs if paragraph.startswith(f"{name} ")]
    assert len(pinned) == rows
    assert list(plans(name)) == pinned
    assert not [paragraph for paragraph in pinned if ": general" in paragraph]


if __name__ == "__main__":
    PINNED.write_text("\n\n".join(text for name in DEVICES for text in plans(name)) + "\n")
