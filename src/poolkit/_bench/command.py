"""`python -m poolkit bench`."""

import argparse
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from poolkit._problem import arguments
from poolkit._problem.dtypes import DTYPES

from . import chart, machine, overheads, registry, report, suites, table
from .devices import harness_for, need
from .everyday import draw
from .rows import LAYOUTS, Row, layer_rows, parse_layer
from .runner import PASSES, Runner

SUITES = (
    "workloads",
    "images",
    "medians",
    "random",
    "everyday",
    "masks",
    "kernelbench",
    "enabled",
    "fusion",
    "models",
    "overheads",
)

_FIXED_SUITES = ("images", "medians", "masks")

_ROWS_WORTH_PROCESSES = 20
_MOST_JOBS = 12
# The everyday suite has many rows, and peers that are a hundred times slower than the best.
_EVERYDAY_BUDGET = 0.03


def _words(choices: Sequence[str] | None) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = list(dict.fromkeys(text.lower().replace(",", " ").split()))
        if not words or (choices and not set(words) <= set(choices)):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not among {', '.join(choices or ['names'])}"
            )
        return words

    return parse


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def output_path(text: str) -> Path:
    """Checked at once, so that a long run is not lost to a typing mistake."""
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to time (lists are separated by commas)").add_argument
    add("suite", nargs="?", type=str.lower, choices=SUITES, default="workloads")
    add("--layer", action="append", help="your own, as 'op=max channels=64 size=56x56 window=3'")
    add("--filter", type=_words(None), metavar="NAMES", help="rows whose name holds one of these")
    add("--layouts", type=_words(LAYOUTS), help="channels first, last, or both")
    add("--dtypes", type=_words(list(DTYPES)), help="by default float32, and on a GPU a 16-bit one")
    add("--passes", type=_words(PASSES), help="forward, training, or both")
    add("--batch", type=_count, help="in place of each layer's own")
    add("--seed", type=int, default=0, help="of the random and everyday suites")
    add("--count", type=_count, help="random layers (20), or everyday rows (300)")
    parts = list(overheads.PARTS)
    add("--parts", type=_words(parts), help=f"of the overheads suite: {', '.join(parts)}")
    add(
        "--ways", type=_words(None), help="of the models suite: enable (the default), convert, fuse"
    )
    add = parser.add_argument_group("how").add_argument
    add(
        "--peers",
        type=_words(["installed", "none", *registry.PEERS]),
        default=["installed"],
        help=f"installed (the default), none, or some of {', '.join(registry.PEERS)}",
    )
    add("--compile", action="store_true", help="add torch.compile to the peers")
    add("--descriptors", action="store_true", help="also time poolkit through poolkit.cudnn")
    add("--numpy", action="store_true", help="on a CPU, use NumPy arrays and never load PyTorch")
    add("--threads", type=_count, help="for every contender and the copy")
    add("--rounds", type=_count, help="samples of each contender (5; everyday 3)")
    add("--jobs", type=_count, help="processes that compile ahead of the timing")
    add = parser.add_argument_group("output").add_argument
    add("--json", type=output_path, metavar="FILE", help="save the results")
    add("--chart", type=output_path, metavar="FILE", help="draw them, as .png, .svg or .pdf")
    add("--load", type=Path, metavar="FILE", help="show saved results, and time nothing")
    add("--quiet", action="store_true", help="show no progress")


def run(options: argparse.Namespace) -> int:
    """The exit status: 1 if poolkit failed on a row or gave a wrong result, 130 after Ctrl-C."""
    if options.chart:
        if options.suite in ("overheads", "models"):
            raise ValueError(f"--chart is given, but the {options.suite} suite has no chart")
        chart.new_figure(options.chart, "--chart")
    results, whole = (report.load(options.load), True) if options.load else _measure(options)
    if options.json:
        report.save(results, options.json)
    print(table.text(results))
    if options.chart:
        chart.draw(results, options.chart)
    failed = any(
        registry.is_ours(name) for result in results["results"] for name in result["faults"]
    )
    return int(failed) if whole else 130


def _rows(suite: str, options: argparse.Namespace) -> list[Row]:
    device, layouts, dtypes = options.device, list(LAYOUTS), ["float32"]
    if suite in (*_FIXED_SUITES, "everyday") and (
        options.batch or options.layouts or options.dtypes
    ):
        raise ValueError(f"the {suite} suite takes no --batch, --layouts or --dtypes")
    if suite == "everyday":
        rows = draw.rows(device, options.seed, options.count or 300)
        rows = [row for row in rows if row.only in (options.passes or PASSES)]
    elif suite in _FIXED_SUITES:
        rows = getattr(suites, suite)(device)
    else:
        if suite == "kernelbench":
            layers, layouts = suites.kernelbench(), ["first"]
        elif suite == "random":
            layers = suites.drawn(device, options.seed, options.count or 20)
            dtypes += ["float16"] * (device == "cuda")
        else:
            layers = [*map(parse_layer, options.layer or [])] or suites.workloads(device)
            dtypes += ["bfloat16"] * (device == "cuda")
        layers = [{**layer, "batch": options.batch or layer["batch"]} for layer in layers]
        rows = list(layer_rows(layers, options.layouts or layouts, options.dtypes or dtypes))
    names = _filtered([row.name for row in rows], options.filter)
    kept = [replace(row, enabled=suite == "enabled") for row in rows if row.name in names]
    for row in kept:
        if not row.problem.dtype.is_float and options.passes == ["training"]:
            raise ValueError(f"--passes is training, but {row} has no gradients")
    return kept


def _filtered(names: Sequence[str], words: Sequence[str] | None) -> list[str]:
    kept = [name for name in names if any(word in name.lower() for word in words or [""])]
    if not kept:
        listed = ", ".join(dict.fromkeys(names))
        raise ValueError(f"--filter is {','.join(words or [])}, but the rows are {listed}")
    return kept


def _jobs(runner: Runner, rows: Sequence[Row]) -> int:
    """Processes pay where compiling takes longer than starting them."""
    many = runner.harness.device == "cuda" and len(rows) >= _ROWS_WORTH_PROCESSES
    return min(os.cpu_count() or 1, _MOST_JOBS) if many or "torch.compile" in runner.names else 1


def _measure(options: argparse.Namespace) -> tuple[report.Report, bool]:
    """The results, and whether the run came to its end."""
    if options.layer and options.suite not in ("workloads", "overheads"):
        raise ValueError(f"--layer takes the place of a suite, but {options.suite} is named too")
    suite = "layer" if options.layer and options.suite == "workloads" else options.suite
    device = options.device
    options.rounds = options.rounds or (3 if suite == "everyday" else 5)
    if suite in ("enabled", "fusion", "models"):
        need("torch", "torch", f"the {suite} suite")
        if options.numpy:
            raise ValueError(f"--numpy is given, but the {suite} suite is of PyTorch")
    if suite == "models":
        harness_for(device, options.rounds, tensors=True)  # which refuses a missing GPU
        results = report.new(suite, device, machine.describe(gpus=device == "cuda"), [])
        return results, _show_progress(_fill_models(results, options), options)
    if suite == "fusion":
        results = report.new(suite, device, machine.describe(gpus=device == "cuda"), [])
        return results, _show_progress(_fill_fusion(results, options), options)
    rows = _rows(suite, options)
    tensors = device == "cuda" or not (options.numpy or find_spec("torch") is None)
    asked = options.peers + ["torch.compile"] * options.compile
    names = ["poolkit", *["poolkit.cudnn"] * options.descriptors]
    names += registry.peers(asked, suite, device, tensors)
    harness = harness_for(device, options.rounds, tensors)
    if suite == "everyday":
        harness.budget = min(harness.budget, _EVERYDAY_BUDGET)
    if options.threads:
        harness.set_threads(options.threads)
    results = report.new(suite, device, machine.describe(gpus=device == "cuda"), names)
    passes = options.passes or (["forward"] if suite in ("kernelbench", "medians") else PASSES)
    fill = _fill_overheads if suite == "overheads" else _fill_rows
    return results, _show_progress(
        fill(results, Runner(harness, names, passes), rows, options), options
    )


def _show_progress(lines: Iterator[str], options: argparse.Namespace) -> bool:
    """Run what yields the lines, and say whether it came to its end."""
    try:
        for line in lines:
            if not options.quiet:
                print(line, file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        print("interrupted: these are the results so far", file=sys.stderr)
        return False
    return True


def _fill_models(results: report.Report, options: argparse.Namespace) -> Iterator[str]:
    from . import models, networks  # which import PyTorch

    names = _filtered(list(networks.NETWORKS), options.filter)
    known = tuple(way for way in models.WAYS if way != report.BASELINE)
    ways = [arguments.choice(way, "--ways", known) for way in options.ways or ["enable"]]
    how = options.batch, options.rounds, options.compile, options.threads
    settings = models.Settings(options.device, ways, options.passes or PASSES, *how)
    results["contenders"], results["models"] = [report.BASELINE, *ways], []
    for number, done in enumerate(models.run(names, settings, options.jobs or 1), 1):
        results["models"] += done
        yield f"[{number}/{len(names)}] {done[0]['name']}"


def _fill_fusion(results: report.Report, options: argparse.Namespace) -> Iterator[str]:
    from . import fusion  # which imports PyTorch

    harness = harness_for(options.device, options.rounds, tensors=True)
    if options.threads:
        harness.set_threads(options.threads)
    dtypes = options.dtypes or ["float32", *["bfloat16"] * (options.device == "cuda")]
    if not all(DTYPES[dtype].is_float for dtype in dtypes):
        raise ValueError(f"--dtypes is {','.join(dtypes)}, but the fusion suite takes only floats")
    peers = ["torch"] * ("none" not in options.peers) + ["torch.compile"] * options.compile
    names = results["contenders"] = ["poolkit", fusion.APART, *peers]
    chains, passes = _filtered(list(fusion.CHAINS), options.filter), options.passes or PASSES
    rows = list(itertools.product(chains, options.layouts or LAYOUTS, dtypes))
    for number, (name, layout, dtype) in enumerate(rows, 1):
        results["results"] += fusion.run(harness, name, layout, dtype, options.batch, names, passes)
        yield f"[{number}/{len(rows)}] {name} {layout} {dtype}"


def _fill_rows(
    results: report.Report, runner: Runner, rows: list[Row], options: argparse.Namespace
) -> Iterator[str]:
    """Yields its progress."""
    if (jobs := min(options.jobs or _jobs(runner, rows), len(rows))) > 1:
        yield f"compiling in {jobs} processes"
        runner.precompile(rows, jobs)
    for number, row in enumerate(rows, 1):
        done = list(runner.run(row))
        results["results"] += done
        times = (table.duration(report.seconds(result, "poolkit")) for result in done)
        yield f"[{number}/{len(rows)}] {row}: {', '.join(times)}"


def _fill_overheads(
    results: report.Report, runner: Runner, rows: list[Row], options: argparse.Namespace
) -> Iterator[str]:
    for part in options.parts or overheads.PARTS:
        yield f"measuring {part}"
        results["overheads"] += overheads.PARTS[part](runner.harness, rows, runner.names)
