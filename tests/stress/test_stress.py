"""The long run's quick form, and that the run can fail."""

import math
import os
import re
import sys
import textwrap

import pytest
from robustness import scripts

from stress import command, layers
from stress.fronts import fronts_on

SEARCH_PATH = os.pathsep.join(sys.path)


def stress(folder, options, status=0, fault=""):
    """What the command prints, with the code `fault` run first in every process."""
    code = f"""
    from stress.command import main

    if __name__ == "__main__":
        raise SystemExit(main({["--jobs", "1", *options.split()]}))
    """
    script = scripts.start(folder, fault + textwrap.dedent(code), PYTHONPATH=SEARCH_PATH)
    return scripts.finish(script, status)


def tally(output, title):
    line = re.search(f"^by {title}: (.*)", output, re.MULTILINE)[1]
    return {name: int(count) for name, count in map(str.split, line.split(", "))}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_front_and_schedule(tmp_path, device):
    if device == "cuda":
        pytest.importorskip("cupy")
    fronts = fronts_on(device)
    shares = {name: math.ceil(3 * front.share) for name, front in fronts.items()}
    cases = sum(shares.values())
    output = stress(tmp_path, f"--device {device} --shapes 3 --cases {cases}")
    assert f"\n{cases} of {cases} cases ran and passed" in output and cases >= 40
    assert tally(output, "front") == shares
    schedules = {name.removeprefix("plan.") for name in fronts if name.startswith("plan.")}
    assert tally(output, "schedule").keys() == {
        *schedules,
        "selection",
        "planes",
        *["bisection"] * (device == "cpu"),
    }
    results = tally(output, "result")
    assert results["y"] == cases and results["indices"] and results["dx"]


def planted(statement):
    """Code that runs `statement` after each pass of the case of seed 2."""
    return textwrap.dedent(f"""
    import ctypes, itertools
    from poolkit._plan import Plan
    from stress.trial import Trial

    run, make, made = Plan.run, Trial.__init__, []
    Trial.__init__ = lambda self, case, *rest: made.append(case) or make(self, case, *rest)

    def faulty(plan, addresses, *rest):
        run(plan, addresses, *rest)
        x, y = (ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)) for address in addresses[:2])
        if made[-1].seed == 2:
            {statement}

    Plan.run = faulty
    """).lstrip()


@pytest.mark.parametrize(
    ("statement", "symptom"),
    [
        ("ctypes.memset(y, 0x55, made[-1].problem.result.size)", "y is wrong"),
        ("x[0] ^= 1", "an input or a gap in an output was written"),
    ],
    ids=["a wrong result", "a stray write"],
)
def test_a_fault_fails_the_run(tmp_path, statement, symptom):
    output = stress(tmp_path, "--fronts cudnn --seed 2 --cases 1", 1, planted(statement))
    assert symptom in output and "\n0 of 1 cases ran and passed" in output


def test_a_crash_is_laid_at_its_seed_and_the_run_goes_on(tmp_path):
    fault, symptom = planted("sum(x[n] for n in itertools.count())"), "the worker died with status"
    output = stress(tmp_path, "--fronts cudnn --shapes 4 --cases 5", 1, fault)
    assert symptom in output and "\n3 of 5 cases ran and passed" in output
    again = re.search("FAILED: python -m stress (.* --seed 2 .*)", output)[1]
    assert symptom in stress(tmp_path, again, 1, fault)


def test_a_run_out_of_time_counts_only_what_ran(tmp_path):
    output = stress(tmp_path, "--fronts numpy --seconds 0.5")
    ran = int(re.search(r"\n(\d+) of 100000 cases ran", output)[1])
    assert 0 < ran < 100_000 and tally(output, "front") == {"numpy": ran}


def test_no_two_cases_are_the_same():
    batches = list(command.batches(command.parse([])))
    seeds = [seed for _, some in batches for seed in some]
    assert len(seeds) == len(set(seeds)) == 100_000
    for number, name in enumerate(["numpy", "caffe", "onnx"]):
        cases = list(layers.draw(fronts_on("cpu")[name], number).cases())
        assert [case.seed for case in cases] == list(range(number * 1000, number * 1000 + 1000))
        assert len({case.problem.shape for case in cases}) == 1000
