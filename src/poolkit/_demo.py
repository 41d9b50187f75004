"""`python -m poolkit demo`: pools a photograph, checks every result, and times it beside a copy."""

import functools
import importlib
import textwrap
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy

from . import _reference
from ._arrays.base import Array
from ._bench import chart, table
from ._bench.check import difference
from ._bench.devices import Harness, harness_for, to_numpy
from ._bench.registry import entry_of
from ._bench.rows import Row
from ._pool import Pool

_SIDE = 512
_TILES = 4
_DIRECTIONS = 16
# A GPU is timed on that many copies of the input, which would otherwise sit in its cache.
_GPU_COPIES = 32


class _Job(NamedTuple):
    row: Row
    values: Array
    fronts: tuple[str, ...] = ("poolkit",)


def _image() -> Array:
    if find_spec("skimage"):
        print("Input: scikit-image's photograph of the astronaut Eileen Collins.")
        return importlib.import_module("skimage.data").astronaut()
    print("Input: a generated image. For a photograph, install poolkit's 'demo' extra.")
    rows, columns, colours = numpy.ogrid[:_SIDE, :_SIDE, :3]
    rings = numpy.sin(numpy.hypot(rows - 200, columns - 300) ** 2 / 2000 + 2 * colours)
    return (127.5 + 127 * rings).astype(numpy.uint8)


def _feature_maps(image: Array) -> Array:
    """A batch of tiles, with a channel for the edges in each direction, as a first layer finds."""
    down, across = numpy.gradient(image.mean(axis=2) / 255)
    angles = numpy.linspace(0, 2 * numpy.pi, _DIRECTIONS, endpoint=False)[:, None, None]
    edges = numpy.maximum(numpy.sin(angles) * down + numpy.cos(angles) * across, 0)
    side = _SIDE // _TILES
    tiles = edges.reshape(_DIRECTIONS, _TILES, side, _TILES, side).transpose(1, 3, 0, 2, 4)
    return tiles.reshape(-1, _DIRECTIONS, side, side).astype(numpy.float32)


def _mosaic(maps: Array) -> Array:
    """The tiles back in their places, with their channels summed."""
    side = maps.shape[-1]
    tiles = maps.sum(axis=1).reshape(_TILES, _TILES, side, side)
    return tiles.swapaxes(1, 2).reshape(_TILES * side, -1)


def _jobs(image: Array) -> list[_Job]:
    maps = _feature_maps(image)
    mean = Pool("avg", (4, 4), axes=(0, 1), dtype="uint8")
    brightest = Pool("max", (8, 8), axes=(0, 1))
    stem = Pool("max", (3, 3), stride=2, padding=1)
    return [
        _Job(Row("As an image", mean, image.shape, "uint8"), image),
        _Job(Row("As an image of floats", brightest, image.shape, "float32"), image / 255),
        _Job(
            Row("As a batch of feature maps", stem, maps.shape, "float32", "first"),
            maps,
            ("poolkit", "poolkit.cudnn"),
        ),
    ]


def _run(harness: Harness, job: _Job) -> tuple[list[Array], bool]:
    """y and any dx, and whether they match the reference's. dy is y: the loss is |y|^2 / 2."""
    row, problem = job.row, job.row.problem
    x, values = harness.place(job.values, row), job.values.astype(row.dtype)
    print(f"\n{row.name}\n{textwrap.indent(row.pool.explain(x), '  ')}")
    expected = {"forward": _reference.forward(problem, values)}
    if problem.dtype.is_float:
        expected["training"] = _reference.backward(problem, values, expected["forward"])
    lines, right = [], True
    for front in job.fronts:
        forward, training, _ = entry_of(front, row, x)
        y = forward()
        results = [to_numpy(y)]
        if training and problem.dtype.is_float:
            results.append(to_numpy(training(y)))
        for (name, reference), result in zip(expected.items(), results, strict=True):
            trains = name == "training"
            fault = difference(problem, result, reference, trains, "the reference")
            right &= not fault
            title = f"{front}, forward{' and backward' * trains}:"
            verdict = f"WRONG: {fault};" if fault else "matches the reference;"
            lines.append([title, verdict, _speed(harness, job, front, trains)])
    print(textwrap.indent(table.aligned(lines, left=3), "  "))
    return results, right


def _speed(harness: Harness, job: _Job, front: str, trains: bool) -> str:
    copies = _GPU_COPIES if harness.device == "cuda" else 1
    values = numpy.concatenate([job.values] * copies)
    row = replace(job.row, shape=values.shape)
    call, training, _ = entry_of(front, row, harness.place(values, row))
    if trains and training:
        call = functools.partial(training, call())
    call()
    seconds, floor = harness.time_beside_copy({front: call}, row.bytes)
    ours, floor = seconds[front], floor * (1 + trains)
    return f"{table.duration(ours)}, {ours / floor:.2f} times a copy's {table.duration(floor)}"


def _draw(jobs: list[_Job], results: list[list[Array]], path: Path) -> None:
    (mean,), (brightest, image_gradient), (pooled, maps_gradient) = results
    pictures = {
        "input": jobs[0].values,
        "4 x 4 mean": mean / 255,
        "8 x 8 max": brightest,
        "its gradient, around the centre": image_gradient[192:320, 192:320],
        "feature maps": _mosaic(jobs[2].values) ** 0.5,
        "3 x 3 max, stride 2": _mosaic(pooled) ** 0.5,
        "its gradient": _mosaic(maps_gradient) ** 0.5,
        "the same, around the centre": _mosaic(maps_gradient)[192:320, 192:320] ** 0.5,
    }
    figure = chart.new_figure(path, "--picture")
    figure.set_size_inches(13, 7)
    for panel, (title, picture) in zip(figure.subplots(2, 4).flat, pictures.items(), strict=True):
        panel.imshow(picture, cmap="magma")
        panel.set_title(title)
        panel.set_axis_off()
    figure.savefig(path, dpi=110)


def run(device: str, picture: Path) -> int:
    """The exit status: 1 if a result is wrong."""
    if draws := find_spec("matplotlib"):
        chart.new_figure(picture, "--picture")
    harness, jobs = harness_for(device, rounds=3, tensors=False), _jobs(_image())
    if device == "cuda":
        print(f"Times are for {_GPU_COPIES} copies of each input at once.")
    results, right = zip(*[_run(harness, job) for job in jobs], strict=True)
    if draws:
        _draw(jobs, list(results), picture)
        print(f"\nSaved a picture as {picture}.")
    else:
        print("\nNo picture was saved: that needs matplotlib, from poolkit's 'demo' extra.")
    return 0 if all(right) else 1
