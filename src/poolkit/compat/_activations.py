"""The activations of Caffe and Caffe2, on either of their engines.

Both engines have the same kernels, so a caller's `out` always takes the default one and its checks.
"""

from poolkit import _engine, cudnn
from poolkit._arrays.base import Array
from poolkit._problem.activations import Activation, ActivationBackward, ActivationForward

from . import _cudnn
from ._shared import Input

_DESCRIPTORS = {
    kind: cudnn.ActivationDescriptor(kind, cudnn.NanPropagation.PROPAGATE)
    for kind in ("relu", "sigmoid", "tanh")
}


def _descriptor(activation: Activation, x: Input, use_cudnn: bool) -> _cudnn.Descriptor | None:
    return _DESCRIPTORS.get(activation.kind) if use_cudnn and _cudnn.takes(x) else None


def forward(activation: Activation, x: Input, use_cudnn: bool, out: Array | None = None) -> Array:
    shape, _, dtype = x.layout
    if out is None and (descriptor := _descriptor(activation, x, use_cudnn)):
        return _cudnn.forward(descriptor, x, shape)
    return _engine.run(ActivationForward(activation, shape, dtype), x.array, out=out)[0]


def backward(
    activation: Activation, x: Input, y: Array, dy: Array, use_cudnn: bool, out: Array | None = None
) -> Array:
    shape, _, dtype = x.layout
    if out is None and (descriptor := _descriptor(activation, x, use_cudnn)):
        return _cudnn.backward(descriptor, x, y, dy)
    residuals = [x.array if name == "x" else y for name in activation.residuals]
    job = ActivationBackward(activation, shape, dtype)
    return _engine.run(job, dy, *residuals, out=out, order=x.layout.order)[0]
