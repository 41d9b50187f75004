"""Time candidate tiles on a GPU, and fit the weights of poolkit's cost model to those timings.

    python tools/fit_gpu_costs.py time timings.json --seconds 600   # needs a GPU, CuPy and ptxas
    python tools/fit_gpu_costs.py fit timings.json                  # needs SciPy

The fit prints new values for `poolkit._gpu.weights.Weights`. They are worth adopting if they lower
the regret on the layers that it held out: the time of the chosen tile over that of the fastest.
"""

import argparse
import functools
import json
import math
import multiprocessing
import os
import random
import statistics
import subprocess
import tempfile
import time
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy

from poolkit._bench import suites
from poolkit._bench.rows import LAYOUTS, layer_rows
from poolkit._gpu import costs
from poolkit._gpu.device import Gpu, gpu_at
from poolkit._gpu.kernel import Chip
from poolkit._gpu.ptx import ptx
from poolkit._gpu.runtime import driver
from poolkit._gpu.schedules import argmax_runs, chain, direct, shared, shared_costs
from poolkit._gpu.schedules.block_tiles import with_block_tile
from poolkit._gpu.schedules.chain_kernel import ChainKernel, chain_kernel
from poolkit._gpu.schedules.shared_kernel import SharedKernel
from poolkit._gpu.targets import GENERATIONS, target_for
from poolkit._gpu.weights import PREFERENCES, Weights
from poolkit._plan.plan import Plan, forget_shapes
from poolkit._problem.jobs import Backward, Forward
from poolkit._problem.layout import dense
from poolkit._stencil.parameters import abstract
from poolkit._tiles.counts import count_ops
from poolkit._tiles.device import Schedule
from poolkit._tiles.splits import Split

JOBS = {"forward": Forward, "train": functools.partial(Forward, train=True), "backward": Backward}
SYMBOL = "candidate"

# Of the direct kernels, the shared-memory ones and the chains, a case times those with the lowest
# estimates, and a sample of the others whose estimates are within a factor of the lowest.
BEST_TILES, SAMPLED_TILES, SAMPLED_FACTOR = 3, 4, 3
REPEATS = 5

FITTED = [name for name in Weights._fields if name not in PREFERENCES]
HELD_OUT_EVERY = 4
# Errors in log time beyond this count less than squared, so that outliers do not steer the fit.
OUTLIER = 0.1
# An error that all of a case's tiles share spoils no choice among them, so it counts less.
COMMON_ERROR = 0.4
# How strongly a weight is drawn to its old value, which keeps those that no timing bears on.
PRIOR = 0.2


def _crowded(layer, rng):
    """A drawn layer with windows that overlap much."""
    window = rng.choice([7, 9, 11, 13, 15, 21, 31, 51][: 3 if len(layer["size"]) == 3 else None])
    changes = {"window": window, "stride": 1, "padding": window // 2, "dilation": 1}
    return layer | changes | {"name": f"{layer['name']}_as_{window}s1"}


def draw_cases(seed, count):
    """Cases of a layer, layout, dtype and job.

    Of every four layers one is the benchmark's, and one has windows that overlap much.
    """
    rng, workloads = random.Random(seed), suites.workloads("cuda")
    for index, layer in enumerate(suites.drawn("cuda", seed, count)):
        if index % 4 == 0:
            layer = workloads[index // 4 % len(workloads)]
        elif index % 4 == 3 and len(layer["size"]) < 3:
            layer = _crowded(layer, rng)
        job = rng.choice(list(JOBS))
        dtypes = ["float32", "bfloat16", "float16", *["uint8"] * (job == "forward")]
        layout, dtype = rng.choice(LAYOUTS), rng.choice(dtypes)
        yield {"layer": layer, "layout": layout, "dtype": dtype, "job": job}


def plan_of(case, device):
    """A case's job and its plan, on dense arrays."""
    (row,) = layer_rows([case["layer"]], [case["layout"]], [case["dtype"]])
    job = JOBS[case["job"]](row.problem)
    specs = (*job.inputs, *job.outputs)
    strides = [dense(spec.shape, row.order, spec.dtype).strides for spec in specs]
    return job, Plan(job, strides, device, device.align)


def host_device(chip):
    """A GPU that can plan, and needs no driver. Its plans are those of any recent generation."""
    return Gpu(0, "any", target_for(GENERATIONS[0]), chip)


def one_pass_device(device, schedule):
    """The device with only that schedule, which is given whole windows however they overlap."""
    methods = {"goes_by_axis": lambda self, stencil: False}
    kind = type("OnePass", (type(device),), methods)
    return kind(**vars(device) | {"schedules": (schedule,)})


def passes_of(case, device):
    """A case's one pass, or the two that might be a chain, or none if it has more."""
    offered = []

    def only_note(passes, chip):
        offered.append(passes)
        return "it is only noted"

    def any_kernel(stencil, chip):
        return direct.DirectKernel.of(stencil, (Split(),) * len(stencil.dims))

    noting = one_pass_device(device, Schedule(any_kernel, only_note))
    steps = plan_of(case, noting)[1].steps
    return offered[0] if offered else [steps[0].kernel.stencil] * (len(steps) == 1)


def tile_of(kernel):
    """A kernel's choices as JSON: its kind, its splits or stages, and any block tile."""
    if isinstance(kernel, ChainKernel):
        return ["chain", tile_of(kernel.producer)[:2], tile_of(kernel.consumer)]
    splits = [list(astuple(split)) for split in kernel.splits]
    if not isinstance(kernel, SharedKernel):
        return ["direct", splits]
    kind = "runs" if kernel.copies_all_results else "words" if kernel.in_words else "shared"
    return [kind, splits, list(map(int, kernel.block_tile))]


def _unblocked(stencil, kind, splits):
    splits = tuple(Split(*split) for split in splits)
    if kind == "direct":
        return direct.DirectKernel.of(stencil, splits)
    if kind == "runs":
        return argmax_runs.in_segments(stencil)
    return SharedKernel(stencil, splits, in_words=kind == "words")


def kernel_of(passes, tile):
    if tile[0] == "chain":
        *stencils, links = chain.linked(passes if len(passes) > 1 else chain.axis_passes(*passes))
        stages = [_unblocked(s, *each[:2]) for s, each in zip(stencils, tile[1:], strict=True)]
        return chain_kernel(*stages, links, tile[2][2]).finalised()
    kernel = _unblocked(*passes, *tile[:2])
    return (with_block_tile(kernel, tile[2]) if tile[2:] else kernel).finalised()


def plan_with_kernel(case, kernel, device):
    """A case's job and the plan that runs one given kernel."""

    def given(passes, chip):
        return kernel

    return plan_of(case, one_pass_device(device, Schedule(given, given)))


def _sample(ranked, rng):
    """The best of some kernels, which come with their estimates, and a few of the others."""
    if isinstance(ranked, str):
        return []
    unique = {kernel: cost for cost, kernel in ranked}
    close = [kernel for kernel, cost in unique.items() if cost <= SAMPLED_FACTOR * ranked[0][0]]
    others = close[BEST_TILES:]
    return close[:BEST_TILES] + rng.sample(others, min(SAMPLED_TILES, len(others)))


def choose_tiles(case, device):
    """A case's passes and the tiles to time: none, unless one kernel of tiles could run it."""
    passes, chip, kernels = passes_of(case, device), device.chip, []
    rng = random.Random(json.dumps(case))
    if len(passes) == 1:
        (stencil,) = passes
        schedules = {step.schedule for step in plan_of(case, device)[1].steps}
        if schedules <= {"chain", "shared", "channels", "general"} and not chain.is_crowded(
            stencil
        ):
            ranked = direct.ranked(stencil, chip, direct.most_lanes(stencil))
            kernels += _sample([(n, direct.DirectKernel.of(stencil, s)) for n, s in ranked], rng)
            kernels += _sample(shared.ranked(stencil, chip), rng)
        kernels += _sample(chain.ranked(chain.axis_passes(stencil), chip), rng)
    else:
        kernels += _sample(chain.ranked(passes, chip), rng)
    return passes, [tile_of(kernel) for kernel in kernels]


class Compiler(NamedTuple):
    """Compiles a case in a worker process. The driver could only assemble one kernel at a time."""

    chip: Chip
    capability: int
    ptxas: str

    def __call__(self, case):
        """The case, its tiles, and their machine code by the `repr` of each kernel's template."""
        target = target_for(self.capability)
        passes, tiles = choose_tiles(case, Gpu(0, "any", target, self.chip))
        binaries = {}
        with tempfile.TemporaryDirectory() as folder:
            source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
            for tile in tiles:
                template, _ = abstract(kernel_of(passes, tile), specialise=True)
                source.write_text(ptx(template, SYMBOL, target))
                command = [self.ptxas, f"-arch=sm_{self.capability}", source, "-o", binary]
                subprocess.run(command, check=True)
                binaries[repr(template)] = binary.read_bytes()
        return case, tiles, binaries


@dataclass(frozen=True)
class PrecompiledGpu(Gpu):
    """A GPU that loads the machine code which a `Compiler` made."""

    binaries: dict = field(default_factory=dict, compare=False)

    def load(self, label, template):
        return driver.load(0, SYMBOL, self.binaries[repr(template)])


@functools.cache
def _noise(dtype):
    """Random elements as bytes. Integer inputs are indices within a window, so they are small."""
    rng, count = numpy.random.default_rng(0), 1 << 20
    if not dtype.is_float:
        return rng.integers(0, 2, count).astype(f"i{dtype.size}").view("uint8")
    floats = rng.standard_normal(count, "float32").view("uint8").reshape(count, 4)
    return floats[:, 4 - dtype.size :].flatten()  # bfloat16 is the upper half of a float32


class Timer:
    """Times kernels on the first GPU's default stream, with events between the launches."""

    def __init__(self):
        import cupy

        self._cupy = cupy
        self._filler = cupy.empty(2 << 30, "uint8")

    def array(self, spec):
        """A device array of random elements, and its address."""
        noise = _noise(spec.dtype)
        repeats = math.ceil(math.prod(spec.shape) * spec.dtype.size / noise.size)
        array = self._cupy.tile(self._cupy.asarray(noise), repeats)
        return array, array.data.ptr

    def _copy(self, size):
        start = self._filler.data
        start.copy_from_device_async(start + self._filler.size // 2, size)

    def microseconds(self, launch):
        """The median time of `launch()`."""
        launch()
        # A long copy lets the host queue all launches before the first one starts.
        self._copy(self._filler.size // 2)
        events = [self._cupy.cuda.Event() for _ in range(REPEATS + 1)]
        for event in events:
            launch()
            event.record()
        events[-1].synchronize()
        return 1000 * statistics.median(map(self._cupy.cuda.get_elapsed_time, events, events[1:]))

    def copy_microseconds(self, traffic):
        """The time of a copy that reads and writes so many bytes in all."""
        size = min(traffic, self._filler.size) // 512 * 256
        return self.microseconds(lambda: self._copy(size)) * traffic / (2 * size)


def terms_of(kernel):
    if isinstance(kernel, direct.DirectKernel):
        counts = count_ops(kernel.stencil, kernel.splits)
        return direct.cost_terms(kernel.stencil, kernel.splits, counts)
    return shared_costs.cost_terms(kernel)


def time_case(case, tiles, device, timer):
    """The case with its timings, in microseconds."""
    passes = passes_of(case, device)
    kernels = [kernel_of(passes, tile) for tile in tiles]
    job, _ = plan_with_kernel(case, kernels[0], device)
    traffic = terms_of(kernels[0]).traffic
    arrays = [timer.array(spec) for spec in (*job.inputs, *job.outputs)]
    addresses = [address for _, address in arrays]
    times = []
    for kernel in kernels:
        forget_shapes()  # so that each candidate has its sizes compiled in
        _, candidate = plan_with_kernel(case, kernel, device)
        assert candidate.scratch == 0
        times.append(round(timer.microseconds(functools.partial(candidate.run, addresses)), 1))
    copy = round(timer.copy_microseconds(traffic), 1)
    return case | {"copy_us": copy, "tiles": tiles, "tile_us": times}


def compile_cases(cases, compiler, workers, deadline):
    """What the compiler returns for each case that it finishes before the deadline."""
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        compiled = pool.imap_unordered(compiler, cases)
        while (remaining := deadline - time.monotonic()) > 0:
            try:
                yield compiled.next(remaining)
            except (StopIteration, multiprocessing.TimeoutError):
                return
            except subprocess.CalledProcessError as error:
                print(f"a case is left out: {error}")


def save(path, name, chip, cases):
    hardware = chip._asdict() | {"name": name}
    del hardware["weights"]
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    path.write_text(f'{{"hardware": {json.dumps(hardware)}, "cases": [\n{lines}\n]}}\n')


def time_command(options):
    deadline = time.monotonic() + options.seconds
    gpu, timer, timed = gpu_at(0), Timer(), []
    major, minor = (
        driver.attribute(0, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
    )
    compiler = Compiler(gpu.chip, 10 * major + minor, options.ptxas)
    cases = list(draw_cases(options.seed, options.cases))
    for case, tiles, binaries in compile_cases(cases, compiler, options.workers, deadline):
        if tiles:
            device = PrecompiledGpu(0, gpu.name, gpu.target, gpu.chip, binaries=binaries)
            timed.append(time_case(case, tiles, device, timer))
            save(options.path, driver.device_name(0), gpu.chip, timed)
    count = sum(len(case["tiles"]) for case in timed)
    print(f"timed {count} tiles of {len(timed)} cases on {gpu.name}")


class Timing(NamedTuple):
    """One timed kernel. `ratio` is its time over that of a copy."""

    terms: costs.CostTerms
    lanes: int
    ratio: float


def timings_of(case, chip):
    passes, timings = passes_of(case, host_device(chip)), []
    for tile, microseconds in zip(case["tiles"], case["tile_us"], strict=True):
        kernel = kernel_of(passes, tile)
        lanes = kernel.splits[-1].lanes if tile[0] == "direct" else 1
        timings.append(Timing(terms_of(kernel), lanes, microseconds / case["copy_us"]))
    return timings


def log_errors(cases, chip):
    """For each timing in some cases' lists, the log of the predicted time over the measured."""
    return [math.log(costs.predict(t.terms, chip) / t.ratio) for case in cases for t in case]


def regret(timings, chip):
    """The time of the kernel that the schedules would choose among these, over the fastest's."""

    def estimate(timing):
        return costs.estimate(timing.terms, chip)

    chosen = min(timings, key=estimate)
    rival = min((t for t in timings if t.terms.is_direct), key=estimate, default=chosen)
    may_yield = not chosen.terms.producer
    if may_yield and shared.prefers_direct(estimate(chosen), estimate(rival), rival.lanes, chip):
        chosen = rival
    return chosen.ratio / min(timing.ratio for timing in timings)


def fit(cases, chip):
    """The chip with the weights that predict these timings best. It fits each weight's factor."""
    from scipy.optimize import least_squares

    old = numpy.array([getattr(chip.weights, name) for name in FITTED])

    def scaled(log_factors):
        values = (old * numpy.exp(log_factors)).tolist()
        weights = chip.weights._replace(**dict(zip(FITTED, values, strict=True)))
        return chip._replace(weights=weights)

    def residuals(log_factors):
        trial = scaled(log_factors)
        errors = [numpy.array(log_errors([case], trial)) for case in cases]
        within = [each - (1 - COMMON_ERROR) * each.mean() for each in errors]
        return numpy.concatenate([*within, PRIOR * log_factors])

    start = numpy.zeros(len(FITTED))
    result = least_squares(
        residuals, start, bounds=(-3, 3), loss="soft_l1", f_scale=OUTLIER, ftol=1e-4, max_nfev=40
    )
    return scaled(result.x)


def _scores(label, cases, chip):
    errors = numpy.expm1(numpy.abs(log_errors(cases, chip)))
    regrets = [regret(timings, chip) for timings in cases]
    return (
        f"{label:24}{len(cases):6}{len(errors):7}{numpy.median(errors):14.1%}"
        f"{statistics.geometric_mean(regrets):13.3f}{max(regrets):14.3f}"
    )


def fit_command(options):
    record = json.loads(options.path.read_text())
    hardware = record["hardware"]
    name = hardware.pop("name")
    old = Chip(**hardware)
    layers = sorted({case["layer"]["name"] for case in record["cases"]})
    if len(layers) < 2:
        raise SystemExit(f"{options.path} has {len(layers)} layers, but a fit needs at least 2")
    held_out_layers = layers[::HELD_OUT_EVERY]
    fitted, held_out = [], []
    for case in record["cases"]:
        group = held_out if case["layer"]["name"] in held_out_layers else fitted
        group.append(timings_of(case, old))
    new = fit(fitted, old)
    print(f"{name}\n\n{'weight':26}{'old':>10}{'new':>10}")
    for weight in FITTED:
        before, after = getattr(old.weights, weight), getattr(new.weights, weight)
        print(f"{weight:26}{before:10.4g}{after:10.4g}")
    print(f"\n{'layers, weights':24} cases  tiles  median error  mean regret  worst regret")
    for label, cases in (("fitted", fitted), ("held out", held_out)):
        print(_scores(f"{label}, old", cases, old))
        print(_scores(f"{label}, new", cases, new))


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    timing = commands.add_parser("time", help="time candidate tiles on the first GPU")
    timing.set_defaults(command=time_command)
    timing.add_argument("path", type=Path, help="the JSON file to write")
    timing.add_argument("--seconds", type=float, default=600, help="when to stop")
    timing.add_argument("--cases", type=int, default=1000, help="how many cases to try at most")
    timing.add_argument("--seed", type=int, default=1000, help="the seed of the random layers")
    timing.add_argument("--ptxas", default="ptxas", help="the path of CUDA's assembler")
    workers = max(os.cpu_count() - 1, 1)
    timing.add_argument("--workers", type=int, default=workers, help="processes that compile")
    fitting = commands.add_parser("fit", help="fit the weights to a file of timings")
    fitting.set_defaults(command=fit_command)
    fitting.add_argument("path", type=Path, help="the JSON file that `time` wrote")
    options = parser.parse_args(arguments)
    options.command(options)


if __name__ == "__main__":
    main()
