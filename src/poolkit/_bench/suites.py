"""The sets of rows."""

import itertools
import json
import math
import random
from importlib import resources

from poolkit._pool import Pool

from .rows import Layer, Row

# The elements of a drawn layer, about as many as a workload's.
_DRAWN_ELEMENTS = {"cpu": 6 << 20, "cuda": 128 << 20}
_DRAWN_SIZES = {1: (500, 20000), 2: (19, 230), 3: (19, 60)}


def workloads(device: str) -> list[Layer]:
    """Pooling layers of real networks."""
    layers = json.loads(resources.files(__package__).joinpath("workloads.json").read_text())
    key = "cpu" if device == "cpu" else "gpu"
    return [{**layer, "batch": layer["batch"][key]} for layer in layers]


def drawn(device: str, seed: int, count: int) -> list[Layer]:
    """Layers that nobody tuned for. A seed gives the same ones on every device and Python."""
    generator = random.Random(seed)

    def between(least: int, most: int) -> int:
        return least + int(generator.random() * (most - least + 1))

    def among(*values: int) -> int:
        return values[between(0, len(values) - 1)]

    layers = []
    for number in range(count):
        rank, op = among(1, 2, 2, 2, 3), ("max", "avg")[among(0, 0, 1)]
        window, stride = between(2, 5 if rank == 3 else 9), between(1, 3)
        dilation = among(1, 1, 1, 2) if op == "max" else 1
        size = [between(*_DRAWN_SIZES[rank]) | 1 for _ in range(rank)]
        if rank > 1 and among(0, 0, 0, 1):
            size[-1] = max(among(7, 13, 20), dilation * (window - 1) + 1)
        channels = among(1, 2, 3, 3, 4, 24, 24, 100, 100)
        name = f"{number}_{op}{window}s{stride}{f'd{dilation}' * (dilation > 1)}"
        layers.append(
            {
                "name": f"{name}_{'x'.join(map(str, [channels, *size]))}",
                "op": op,
                "batch": max(1, _DRAWN_ELEMENTS[device] // (channels * math.prod(size))),
                "channels": channels,
                "size": size,
                "window": window,
                "stride": stride,
                "padding": among(0, window // 2),
                "dilation": dilation,
            }
        )
    return layers


def kernelbench() -> list[Layer]:
    """Problems 41 to 46 of KernelBench's first level, at full size."""
    keys = ("op", "batch", "channels", "size", "window", "stride", "padding", "dilation")
    problems = {
        41: ("max", 64, 192, [65536], 8, 1, 4, 3),
        42: ("max", 32, 64, [512, 512], 4, 1, 1, 1),
        43: ("max", 16, 32, [128, 128, 128], 3, 2, 1, 3),
        44: ("avg", 64, 128, [65536], 8, 1, 4, 1),
        45: ("avg", 16, 64, [2048, 2048], 11, 11, 0, 1),
        46: ("avg", 16, 32, [128, 128, 256], 3, 2, 1, 1),
    }
    return [
        dict(
            zip(keys, values, strict=True),
            name=f"kernelbench_{number}",
            count_include_pad=values[0] == "avg",
        )
        for number, values in problems.items()
    ]


def images(device: str) -> list[Row]:
    """Image and signal processing. A GPU's inputs are longer, so that they outgrow its cache."""
    scale = 1 if device == "cpu" else 16
    photograph, plane = (3000 * scale, 4000), (2048 * scale, 2048)

    def moving(kind: str, window: int) -> Pool:
        return Pool(kind, window, 1, window // 2, count_include_pad=kind == "avg")

    halve = Pool("avg", (2, 2), axes=(0, 1), dtype="uint8")
    halve_volume = Pool("avg", (2, 2, 2), dtype="uint16")
    skipping = Pool("avg", 101, 1, 50, nan="skip")
    return [
        Row("halve_photograph", halve, (*photograph, 3), "uint8", content="photograph"),
        *(
            Row(
                f"dilate_{window}", moving("max", window), photograph, "uint8", content="photograph"
            )
            for window in (31, 101)
        ),
        Row("halve_volume", halve_volume, (64 * scale, 512, 512), "uint16"),
        Row("moving_nanmean", skipping, (10**7 * scale,), "float32", content="gaps"),
        *(
            Row(f"{kind}_{window}", moving(kind, window), plane, "float32")
            for kind in ("max", "avg")
            for window in (11, 101)
        ),
        *(
            Row(f"global_{kind}", Pool(kind, output_size=(1, 1)), shape, "float32", "first")
            for kind in ("max", "avg")
            for shape in [(1, 3, 2048, 2048 if device == "cpu" else 8192)]
        ),
    ]


def masks(device: str) -> list[Row]:
    """Borders beside the same layers without, masked means, variances, and moving statistics."""
    on_cpu = device == "cpu"
    maps, tokens = (16 if on_cpu else 96, 3, 192, 640), (32 if on_cpu else 256, 512, 768)
    rows = [
        Row(f"{kind}_{side}_{border or 'absent'}", pool, maps, "float32", "first")
        for kind, side in [("avg", 3), ("max", 7)]
        for border in (None, "mirror")
        for pool in [Pool(kind, (side, side), 1, side // 2, border=border)]
    ]
    rows += [
        Row(f"{kind}_7", Pool(kind, (7, 7), 1, 3), maps, "float32", "first")
        for kind in ("var", "std")
    ]
    sentences, dtype = Pool("avg", output_size=1, axes=1), "float32" if on_cpu else "bfloat16"
    rows.append(Row("token_mean", sentences, tokens, dtype, "first", mask=(*tokens[:2], 1)))
    for kind in ("avg", "std") * on_cpu:
        for window in 5, 50, 1000, 50_000:
            pool = Pool(kind, window, 1, "causal", nan="skip", min_count=window // 2)
            rows.append(
                Row(f"moving_{kind}_{window}", pool, (2 * 10**6,), "float64", content="gaps")
            )
    return rows


def medians(device: str) -> list[Row]:
    """Median filters of a photograph and of a signal, and the mode of a volume of labels."""
    on_cpu, rows = device == "cpu", []
    # SciPy takes microseconds a pixel over a large window, so those get a smaller photograph.
    for sides, dtypes, shape in [
        ((3, 5), ("uint8", "float32"), (2048, 2048) if on_cpu else (8192, 8192)),
        ((7, 15), ("uint8", "uint16", "float32"), (1024, 1024) if on_cpu else (2048, 2048)),
        ((31, 101) * on_cpu, ("uint8",), (1024, 1024)),
        ((31, 101) * on_cpu, ("float32",), (256, 256)),
    ]:
        for side, dtype in itertools.product(sides, dtypes):
            pool = Pool("median", side, 1, side // 2, axes=(0, 1), border="nearest", dtype=dtype)
            rows.append(Row(f"median_{side}_grey", pool, shape, dtype, content="photograph"))
            if dtype == "uint8" or side <= 5:
                rows.append(
                    Row(f"median_{side}_rgb", pool, (*shape, 3), dtype, content="photograph")
                )
    for window in (11, 101, 9999) * on_cpu:
        pool = Pool("median", window, 1, "causal", min_count=window)
        rows.append(Row(f"moving_median_{window}", pool, (10**6,), "float64"))
    volume = (128 if on_cpu else 1024, 512, 512)
    return [*rows, Row("mode_of_labels", Pool("mode", (2, 2, 2)), volume, "uint32")]
