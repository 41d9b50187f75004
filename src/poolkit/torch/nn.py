"""`torch.nn`'s pooling modules on poolkit's kernels: each is a subclass with its own `forward`."""

from typing import Any

from torch import Tensor, nn

from . import functional
from ._stand_in import stands_in

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
]


@stands_in
class MaxPool1d(nn.MaxPool1d):
    """This is `torch.nn.MaxPool1d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.tensor([[1.0, 4.0, 3.0, 2.0]])
    >>> poolkit.torch.nn.MaxPool1d(2)(x)
    tensor([[4., 3.]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.max_pool1d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.return_indices,
        )


@stands_in
class MaxPool2d(nn.MaxPool2d):
    """This is `torch.nn.MaxPool2d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.tensor([[[1.0, 4.0], [3.0, 2.0]]])
    >>> poolkit.torch.nn.MaxPool2d(2)(x)
    tensor([[[4.]]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.max_pool2d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.return_indices,
        )


@stands_in
class MaxPool3d(nn.MaxPool3d):
    """This is `torch.nn.MaxPool3d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.arange(8.0).view(1, 2, 2, 2)
    >>> poolkit.torch.nn.MaxPool3d(2)(x)
    tensor([[[[7.]]]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.max_pool3d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.return_indices,
        )


@stands_in
class AvgPool1d(nn.AvgPool1d):
    """This is `torch.nn.AvgPool1d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.tensor([[1.0, 4.0, 3.0, 2.0]])
    >>> poolkit.torch.nn.AvgPool1d(2)(x)
    tensor([[2.5000, 2.5000]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.avg_pool1d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
        )


@stands_in
class AvgPool2d(nn.AvgPool2d):
    """This is `torch.nn.AvgPool2d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.tensor([[[1.0, 4.0], [3.0, 2.0]]])
    >>> poolkit.torch.nn.AvgPool2d(2)(x)
    tensor([[[2.5000]]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.avg_pool2d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )


@stands_in
class AvgPool3d(nn.AvgPool3d):
    """This is `torch.nn.AvgPool3d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.arange(8.0).view(1, 2, 2, 2)
    >>> poolkit.torch.nn.AvgPool3d(2)(x)
    tensor([[[[3.5000]]]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.avg_pool3d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )


@stands_in
class AdaptiveMaxPool1d(nn.AdaptiveMaxPool1d):
    """This is `torch.nn.AdaptiveMaxPool1d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.tensor([[1.0, 4.0, 3.0, 2.0]])
    >>> poolkit.torch.nn.AdaptiveMaxPool1d(2)(x)
    tensor([[4., 3.]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.adaptive_max_pool1d(input, self.output_size, self.return_indices)


@stands_in
class AdaptiveMaxPool2d(nn.AdaptiveMaxPool2d):
    """This is `torch.nn.AdaptiveMaxPool2d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.tensor([[[1.0, 4.0], [3.0, 2.0]]])
    >>> poolkit.torch.nn.AdaptiveMaxPool2d(1)(x)
    tensor([[[4.]]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.adaptive_max_pool2d(input, self.output_size, self.return_indices)


@stands_in
class AdaptiveMaxPool3d(nn.AdaptiveMaxPool3d):
    """This is `torch.nn.AdaptiveMaxPool3d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.arange(8.0).view(1, 2, 2, 2)
    >>> poolkit.torch.nn.AdaptiveMaxPool3d(1)(x)
    tensor([[[[7.]]]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.adaptive_max_pool3d(input, self.output_size, self.return_indices)


@stands_in
class AdaptiveAvgPool1d(nn.AdaptiveAvgPool1d):
    """This is `torch.nn.AdaptiveAvgPool1d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.tensor([[1.0, 4.0, 3.0, 2.0]])
    >>> poolkit.torch.nn.AdaptiveAvgPool1d(2)(x)
    tensor([[2.5000, 2.5000]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.adaptive_avg_pool1d(input, self.output_size)


@stands_in
class AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    """This is `torch.nn.AdaptiveAvgPool2d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.tensor([[[1.0, 4.0], [3.0, 2.0]]])
    >>> poolkit.torch.nn.AdaptiveAvgPool2d(1)(x)
    tensor([[[2.5000]]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.adaptive_avg_pool2d(input, self.output_size)


@stands_in
class AdaptiveAvgPool3d(nn.AdaptiveAvgPool3d):
    """This is `torch.nn.AdaptiveAvgPool3d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.arange(8.0).view(1, 2, 2, 2)
    >>> poolkit.torch.nn.AdaptiveAvgPool3d(1)(x)
    tensor([[[[3.5000]]]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.adaptive_avg_pool3d(input, self.output_size)


@stands_in
class LPPool1d(nn.LPPool1d):
    """This is `torch.nn.LPPool1d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.tensor([[1.0, 4.0, 3.0, 2.0]])
    >>> poolkit.torch.nn.LPPool1d(1, 2)(x)
    tensor([[5., 5.]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.lp_pool1d(
            input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode
        )


@stands_in
class LPPool2d(nn.LPPool2d):
    """This is `torch.nn.LPPool2d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.tensor([[[1.0, 4.0], [3.0, 2.0]]])
    >>> poolkit.torch.nn.LPPool2d(1, 2)(x)
    tensor([[[10.]]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.lp_pool2d(
            input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode
        )


@stands_in
class LPPool3d(nn.LPPool3d):
    """This is `torch.nn.LPPool3d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> x = torch.arange(8.0).view(1, 2, 2, 2)
    >>> poolkit.torch.nn.LPPool3d(1, 2)(x)
    tensor([[[[28.]]]])
    """

    def forward(self, input: Tensor) -> Any:
        return functional.lp_pool3d(
            input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode
        )


@stands_in
class MaxUnpool1d(nn.MaxUnpool1d):
    """This is `torch.nn.MaxUnpool1d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> y, indices = torch.tensor([[4.0]]), torch.tensor([[1]])
    >>> poolkit.torch.nn.MaxUnpool1d(2)(y, indices)
    tensor([[0., 4.]])
    """

    def forward(self, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Any:
        return functional.max_unpool1d(
            input, indices, self.kernel_size, self.stride, self.padding, output_size
        )


@stands_in
class MaxUnpool2d(nn.MaxUnpool2d):
    """This is `torch.nn.MaxUnpool2d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> y, indices = torch.tensor([[[4.0]]]), torch.tensor([[[1]]])
    >>> poolkit.torch.nn.MaxUnpool2d((1, 2))(y, indices)
    tensor([[[0., 4.]]])
    """

    def forward(self, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Any:
        return functional.max_unpool2d(
            input, indices, self.kernel_size, self.stride, self.padding, output_size
        )


@stands_in
class MaxUnpool3d(nn.MaxUnpool3d):
    """This is `torch.nn.MaxUnpool3d` on poolkit's kernels.

    >>> import torch, poolkit
    >>> y, indices = torch.tensor([[[[4.0]]]]), torch.tensor([[[[1]]]])
    >>> poolkit.torch.nn.MaxUnpool3d((1, 1, 2))(y, indices)
    tensor([[[[0., 4.]]]])
    """

    def forward(self, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Any:
        return functional.max_unpool3d(
            input, indices, self.kernel_size, self.stride, self.padding, output_size
        )
