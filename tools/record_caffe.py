"""Record the real Caffe's answers, forward and backward, for the tests.

micromamba create -p CAFFE --override-channels -c conda-forge caffe=1.0=py36h3167481_210
micromamba create -p CV --override-channels -c conda-forge libopencv=4.2.0=py36_2
GLOG_minloglevel=2 LD_LIBRARY_PATH=CAFFE/lib:CV/lib CAFFE/bin/python tools/record_caffe.py
"""

import math
import random
import tempfile

import caffe
import numpy
from recordings import save, values

NET = """
force_backward: true
layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ dim: {shape} }} }} }}
layer {{ name: "y" type: "{layer}" bottom: "x" top: "y" {mask} {message} {{ {fields} }} }}
"""


def forward(layer, parameters, x, mask=False):
    with tempfile.NamedTemporaryFile("w", suffix=".prototxt") as file:
        fields = " ".join(f"{name}: {value}" for name, value in parameters.items())
        text = NET.format(
            shape=list(x.shape),
            layer=layer,
            mask='top: "mask"' * mask,
            message=layer.lower() + "_param",
            fields=fields,
        )
        print(text, file=file, flush=True)
        net = caffe.Net(file.name, caffe.TEST)
    net.blobs["x"].data[...] = x
    net.forward()
    return net


def answer(rng, layer, parameters, x):
    is_max = layer == "Pooling" and parameters.get("pool", "MAX") == "MAX"
    net = forward(layer, parameters, x, mask=is_max)
    y = net.blobs["y"].data.copy()
    case = {"layer": layer, "parameters": parameters, "x": x, "y": y, "dy": values(rng, y.shape)}
    if is_max:
        case["mask"] = net.blobs["mask"].data.copy()
        # Caffe would add these to the element before the plane.
        case["dy"][case["mask"] < 0] = 0
    net.blobs["y"].diff[...] = case["dy"]
    net.backward()
    case["dx"] = net.blobs["x"].diff.copy()
    return case


def spelled(rng, single, stem, pair, default=None):
    if pair[0] != pair[1] or rng.random() < 0.2:
        return {stem + "_h": pair[0], stem + "_w": pair[1]}
    return {} if pair[0] == default and rng.random() < 0.7 else {single: pair[0]}


def windows(rng):
    """Spatial sizes, and the fields of windows that leave an output."""

    def pair(low, high):
        first = rng.randint(low, high)
        return numpy.array([first, first if rng.random() < 0.4 else rng.randint(low, high)])

    while True:
        sizes, kernel, stride = pair(1, 9), pair(1, 4), pair(1, 3)
        pad = pair(0, 2) * (rng.random() < 0.7)
        if all(pad < kernel) and all(sizes + 2 * pad + stride > kernel):
            fields = spelled(rng, "kernel_size", "kernel", kernel.tolist())
            fields.update(spelled(rng, "stride", "stride", stride.tolist(), default=1))
            fields.update(spelled(rng, "pad", "pad", pad.tolist(), default=0))
            return sizes.tolist(), fields


def pooling(rng, method):
    sizes, parameters = windows(rng)
    if rng.random() < 0.07:
        parameters = {"global_pooling": True}
    if method == "AVE" or rng.random() < 0.7:
        parameters["pool"] = method
    special = [math.nan, math.inf, -math.inf] if rng.random() < 0.3 else ()
    x = values(rng, [rng.randint(1, 2), rng.randint(1, 2), *sizes], special=special)
    case = answer(rng, "Pooling", parameters, x)
    if method == "AVE":
        probe = forward("Pooling", dict(parameters, pool="MAX"), numpy.zeros_like(x))
        case["empty"] = probe.blobs["y"].data < 0
    return case


def activation(rng, layer, parameters):
    shape = [rng.randint(2, 4) for _ in range(rng.randint(1, 4))]
    special = [math.inf, 30.0, -30.0] + [math.nan] * (not parameters)
    return answer(rng, layer, parameters, values(rng, shape, special=special))


def main():
    rng = random.Random(7)
    cases = [pooling(rng, method) for method in ["MAX", "AVE"] * 55]
    layers = [("ReLU", {"negative_slope": slope}) for slope in (0.1, -0.5)]
    layers += [(name, {}) for name in ("ReLU", "Sigmoid", "TanH")]
    cases += [activation(rng, *layer) for layer in layers * 4]
    save("caffe", caffe.__version__, cases)


if __name__ == "__main__":
    main()
