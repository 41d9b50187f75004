"""A pooling operator's arguments, in all their spellings -> windows."""

from dataclasses import replace
from typing import Any

from poolkit._problem import arguments
from poolkit._problem.axis import Windows, padded_windows

from .._shared import enumerated

_LEGACY_PADS = ("NOTSET", "VALID", "SAME", "CAFFE_LEGACY_POOLING")


def _spelled(args: dict[str, Any], stem: str, sides: str, least: int = 1) -> tuple[int, ...]:
    """The entries of `<stem>`, `<stem>_<side>` or `<stem>s`; the first two are always 2-d.

    As in Caffe2, `<stem>` beats the group of sides, and an incomplete group counts for nothing.
    """
    group, plural = [f"{stem}_{side}" for side in sides], stem + "s"
    names = [stem] * len(sides) if stem in args else group
    complete = all(name in args for name in names)
    if plural not in args:
        if not complete:
            return ()
        return tuple([arguments.integer(args[name], name, least) for name in names])
    if complete:
        raise ValueError(f"{plural} and {names[0]} are both given, but only one spelling may be")
    entries = arguments.integers(args[plural], plural, least)
    if not isinstance(entries, tuple):
        raise TypeError(f"{plural} is {entries}, but must be a list; {stem} takes one integer")
    return entries


def _filled(entries: tuple[int, ...], name: str, count: int, default: int) -> tuple[int, ...]:
    if entries and len(entries) != count:
        raise ValueError(f"{name} are {entries}, but the kernel's rank calls for {count} entries")
    return entries or (default,) * count


class Geometry:
    def __init__(self, args: dict[str, Any]) -> None:
        order = arguments.choice(args.get("order", "NCHW"), "order", ("NCHW", "NHWC"))
        self.channels_last = order == "NHWC"
        self._legacy_pad = enumerated(args.get("legacy_pad", 0), "legacy_pad", _LEGACY_PADS)
        self._global = arguments.flag(args.get("global_pooling", False), "global_pooling")
        self._kernels = _spelled(args, "kernel", "hw", least=0 if self._global else 1)
        rank, pads = len(self._kernels) or 2, _spelled(args, "pad", "tlbr", least=0)
        self._strides = _filled(_spelled(args, "stride", "hw"), "strides", rank, 1)
        self._pads = _filled(pads, "pads", 2 * rank, 0)
        dilations = _filled(_spelled(args, "dilation", "hw"), "dilations", rank, 1)
        if max(dilations) > 1:
            raise ValueError(f"dilations are {dilations}, but pooling takes only 1")
        if pads and self._legacy_pad in ("VALID", "SAME"):
            raise ValueError(f"pads are {pads}, but legacy_pad {self._legacy_pad} takes none")
        if self._global:
            if any(pads) or max(self._strides) > 1:
                raise ValueError(f"{self}, but global_pooling takes stride 1 and pad 0")
        elif not self._kernels:
            raise ValueError("kernel, kernel_h and kernel_w, kernels or global_pooling is needed")
        elif rank > 3:
            raise ValueError(f"kernels are {self._kernels}, but at most 3 axes are pooled")
        elif any(p >= k for p, k in zip(self._pads, self._kernels * 2, strict=True)):
            raise ValueError(f"{self}, but each pad must be smaller than its kernel")

    def __str__(self) -> str:
        return f"kernels are {self._kernels}, strides {self._strides} and pads {self._pads}"

    def axes(self, shape: tuple[int, ...], name: str) -> list[Windows]:
        sizes = shape[1:-1] if self.channels_last else shape[2:]
        if not sizes or not (self._global or len(sizes) == len(self._kernels)):
            wanted = "1 or more" if self._global else len(self._kernels)
            raise ValueError(
                f"{name} has shape {shape}, but must have batch, channel and {wanted} spatial "
                "axes; only the list `kernels` gives a rank other than 2"
            )
        if self._global:
            return [Windows(size, 1, size) for size in sizes]
        heads, tails = self._pads[: len(sizes)], self._pads[len(sizes) :]
        steps = zip(sizes, self._kernels, self._strides, heads, tails, strict=True)
        axes = [self._axis(*step) for step in steps]
        if min(axis.out for axis in axes) < 1:
            raise ValueError(f"{self}, but no window fits in {name} of shape {shape}")
        return axes

    def _axis(self, size: int, kernel: int, stride: int, head: int, tail: int) -> Windows:
        if self._legacy_pad == "SAME":
            # A stride longer than the kernel can make this negative, which crops the input.
            out = -(-size // stride)
            total = (out - 1) * stride + kernel - size
            head = int(total / 2)
            return Windows(size, out, kernel, stride, 1, head, total - head)
        if self._legacy_pad == "CAFFE_LEGACY_POOLING":
            steps = size, kernel, stride, 1, head, head
            axis = padded_windows(*steps, "ceil_drop" if head else "ceil")
            return replace(axis, after=head + stride * (axis.out - padded_windows(*steps).out))
        return padded_windows(size, kernel, stride, 1, head, tail)
