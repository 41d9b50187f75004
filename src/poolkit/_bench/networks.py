"""The whole models that the benchmark times. Their weights are random."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from .devices import need


class Network(NamedTuple):
    """`batches` are the full ones, on a CPU and on a GPU."""

    build: Callable[[], nn.Module]
    sample: tuple[int, ...]
    batches: tuple[int, int] = 8, 128


def _block(convolution: Any, norm: Any, inputs: int, outputs: int, window: int) -> nn.Module:
    layer = convolution(inputs, outputs, window, padding=window // 2, bias=False)
    return nn.Sequential(layer, norm(outputs), nn.ReLU(inplace=True))


class Sppf(nn.Module):
    """YOLO's pyramid: three 5 x 5 maxima in a chain, between two pointwise convolutions."""

    def __init__(self, channels: int = 512) -> None:
        super().__init__()
        self.narrow = _block(nn.Conv2d, nn.BatchNorm2d, channels, channels // 2, 1)
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)
        self.widen = _block(nn.Conv2d, nn.BatchNorm2d, 2 * channels, channels, 1)

    def forward(self, x: torch.Tensor) -> Any:
        levels = [self.narrow(x)]
        for _ in range(3):
            levels.append(self.pool(levels[-1]))
        return self.widen(torch.cat(levels, 1))


def _encoder_3d() -> nn.Module:
    layers = []
    for channels in 8, 16, 32:
        layers += [_block(nn.Conv3d, nn.BatchNorm3d, channels, 2 * channels, 3), nn.MaxPool3d(2)]
    return nn.Sequential(*layers)


def _torchvision(name: str, side: int = 224, **options: bool) -> Network:
    def build() -> Any:
        return need("torchvision.models", "models", name).get_model(name, **options)

    return Network(build, (3, side, side))


def _poolformer() -> Any:
    return need("timm", "models", "poolformer_s12").create_model("poolformer_s12")


NETWORKS = {
    "resnet18": _torchvision("resnet18"),
    "resnet50": _torchvision("resnet50"),
    "vgg11_bn": _torchvision("vgg11_bn"),
    "densenet121": _torchvision("densenet121"),
    "googlenet": _torchvision("googlenet", aux_logits=False, init_weights=False),
    "inception_v3": _torchvision("inception_v3", 299, aux_logits=False, init_weights=False),
    "squeezenet1_1": _torchvision("squeezenet1_1"),
    "poolformer_s12": Network(_poolformer, (3, 224, 224)),
    "sppf": Network(Sppf, (512, 20, 20)),
    "encoder3d": Network(_encoder_3d, (8, 96, 96, 96), (2, 8)),
}
