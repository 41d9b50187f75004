"""Record the real Caffe2's answers, forward and backward, for the tests.

micromamba create -p DIR --override-channels -c conda-forge \\
    python=3.9 'pytorch=1.10.2=cpu*' 'numpy<1.24' protobuf future six
DIR/bin/python tools/record_caffe2.py
"""

import math
import random

import numpy
import torch
from caffe2.python import core, workspace
from recordings import save, values

NOTSET, VALID, SAME, CAFFE_LEGACY_POOLING = range(4)
SPECIAL = [math.nan, math.inf, -math.inf]
HALVE = {"kernel": 2, "stride": 2}
KEEP = {"kernel": 3, "pad": 1}

# Each is a list of (type, input, output, arguments), and the blobs to differentiate.
GRAPHS = [
    ([("Relu", "x", "a", {}), ("MaxPool", "a", "y", HALVE)], "y"),
    ([("Tanh", "x", "a", {}), ("Relu", "a", "b", {}), ("AveragePool", "b", "y", KEEP)], "y"),
    ([("Sigmoid", "x", "x", {}), ("LpPool", "x", "y", HALVE)], "y"),
    ([("MaxPool", "x", "y", HALVE), ("AveragePool", "x", "z", KEEP)], "yz"),
    ([("MaxPool", "x", "y", KEEP), ("Tanh", "x", "z", {}), ("Relu", "x", "w", {})], "yzw"),
    ([("MaxPool", "x", "a", KEEP), ("Tanh", "a", "y", {}), ("MaxPool", "a", "z", HALVE)], "yz"),
    ([("MaxPool", "x", "y", HALVE), ("Tanh", "x", "unused", {})], "y"),
]


def run(operators, blobs, seeds):
    workspace.ResetWorkspace()
    net = core.Net("net")
    for type, source, target, args in operators:
        getattr(net, type)(source, target, **args)
    gradients = net.AddGradientOperators(seeds)
    for name, array in blobs.items():
        workspace.FeedBlob(name, array)
        if not net.BlobIsDefined(name):
            net.AddExternalInput(name)
    workspace.RunNetOnce(net)
    return gradients


def answer(rng, operators, x, ys="y", ones=False):
    run(operators, {"x": x}, {})
    outputs = {y: workspace.FetchBlob(y) for y in ys}
    dys = {} if ones else {y + "_seed": values(rng, outputs[y].shape) for y in ys}
    seeds = {y: None if ones else y + "_seed" for y in ys}
    gradients = run(operators, {"x": x, **dys}, seeds)
    return {
        "operators": operators,
        "fed": {"x": x, **dys},
        "seeds": seeds,
        "outputs": outputs,
        "dx": workspace.FetchBlob(gradients["x"]),
    }


def spelled(rng, stem, sides, entries):
    if len(entries) != len(sides) or rng.random() < 0.3:
        return {stem + "s": entries}
    if len(set(entries)) == 1:
        return {stem: entries[0]}
    return {f"{stem}_{side}": entries[number] for number, side in enumerate(sides)}


def windows(rng, rank, may_be_empty):
    """Spatial sizes, and the arguments of windows that fit them."""

    def each(low, high, count=rank):
        same = rng.random() < 0.4
        return numpy.resize([rng.randint(low, high) for _ in range(1 if same else count)], count)

    legacy_pad = rng.choice([NOTSET, NOTSET, VALID, SAME, CAFFE_LEGACY_POOLING])
    padded = legacy_pad in (NOTSET, CAFFE_LEGACY_POOLING) and rng.random() < 0.8
    while True:
        sizes, kernels, strides = each(1, [13, 8, 5][rank - 1]), each(1, 3), each(1, 4)
        pads = each(0, 2, 2 * rank) * padded
        tails = pads[:rank] if legacy_pad else pads[rank:]
        fits = legacy_pad == SAME or all(sizes + pads[:rank] + tails >= kernels)
        empty = legacy_pad == CAFFE_LEGACY_POOLING and any(strides > kernels)
        if fits and all(pads < numpy.tile(kernels, 2)) and (may_be_empty or not empty):
            break
    args = spelled(rng, "kernel", "hw", kernels.tolist())
    if any(strides > 1):
        args.update(spelled(rng, "stride", "hw", strides.tolist()))
    if padded:
        args.update(spelled(rng, "pad", "tlbr", pads.tolist()))
    if legacy_pad:
        args["legacy_pad"] = legacy_pad
    return sizes.tolist(), args


def max_input(rng, shape, args):
    """Whether a max can be NaN or the lowest float varies with rank and order, so none is."""
    # In NCHW, a NaN can hide the elements that follow it.
    special = SPECIAL if args.get("order") == "NHWC" else [math.inf, -math.inf]
    while True:
        x = values(rng, shape, special=special if rng.random() < 0.6 else ())
        run([("MaxPool", "x", "y", args)], {"x": x}, {})
        y = workspace.FetchBlob("y")
        if not (numpy.isnan(y) | (y == numpy.finfo(y.dtype).min)).any():
            return x


def pooling(rng, type, order):
    rank = 2 if type == "LpPool" else rng.choice([1, 2, 2, 3])
    # The other kernels may read past the input for an empty window.
    may_be_empty = type == "LpPool" or (type, order) == ("AveragePool", "NHWC")
    sizes, args = windows(rng, rank, may_be_empty)
    if type != "LpPool" and rng.random() < 0.08:
        args = {"global_pooling": True}
    if order == "NHWC" or rng.random() < 0.5:
        args["order"] = order
    batch, channels = rng.randint(1, 2), rng.randint(1, 3)
    shape = [batch, channels, *sizes] if order == "NCHW" else [batch, *sizes, channels]
    x = max_input(rng, shape, args) if type == "MaxPool" else values(rng, shape)
    if type == "AveragePool" and rng.random() < 0.5:
        args["count_include_pad"] = True
    if type == "LpPool":
        x[x == 0] = 3  # the gradient is unguarded at 0
        args.update(rng.choice([{}, {"p": 1.0}, {"p": 1.5}, {"p": 3.0}]))
    elif rng.random() < 0.2:
        type += f"{rank}D"
    return answer(rng, [(type, "x", "y", args)], x)


def activation(rng, type):
    shape = [rng.randint(2, 4) for _ in range(rng.randint(1, 4))]
    x = values(rng, shape, special=[*SPECIAL, 30.0])
    return answer(rng, [(type, "x", "y", {})], x)


def main():
    rng = random.Random(7)
    types = ["MaxPool", "AveragePool"] * 22 + ["LpPool"] * 8
    cases = [pooling(rng, type, order) for type in types for order in ("NCHW", "NHWC")]
    cases += [activation(rng, type) for type in ["Relu", "Sigmoid", "Tanh"] * 3]
    for operators, ys in GRAPHS:
        cases += [answer(rng, operators, values(rng, (2, 2, 5, 6)), ys, n) for n in (False, True)]
    # Here Caffe2 would lose a fed gradient of y, though it keeps ones.
    operators = [("Relu", "x", "y", {}), ("AveragePool", "y", "z", HALVE)]
    cases.append(answer(rng, operators, values(rng, (2, 2, 5, 6)), "yz", ones=True))
    save("caffe2", torch.__version__, cases)


if __name__ == "__main__":
    main()
