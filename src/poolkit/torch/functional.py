"""`torch.nn.functional`'s pooling functions, with its signatures, on poolkit's kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._calls import adaptive, autocast, lp_pool, pool, unpool

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
]

_Sizes = int | Sequence[int]
_OutputSize = int | Sequence[int | None] | None


def max_pool1d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take each window's largest element, as in `torch.nn.functional.max_pool1d`.

    >>> import torch, poolkit
    >>> x = torch.tensor([[1.0, 4.0, 3.0, 2.0]])
    >>> poolkit.torch.functional.max_pool1d(x, 2)
    tensor([[4., 3.]])
    """
    return pool(
        "max_pool1d", input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )


def max_pool2d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take each window's largest element, as in `torch.nn.functional.max_pool2d`.

    >>> import torch, poolkit
    >>> x = torch.tensor([[[1.0, 4.0], [3.0, 2.0]]])
    >>> poolkit.torch.functional.max_pool2d(x, 2)
    tensor([[[4.]]])
    """
    return pool(
        "max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )


def max_pool3d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take each window's largest element, as in `torch.nn.functional.max_pool3d`.

    >>> import torch, poolkit
    >>> x = torch.arange(8.0).view(1, 2, 2, 2)
    >>> poolkit.torch.functional.max_pool3d(x, 2)
    tensor([[[[7.]]]])
    """
    input = input if return_indices else autocast(input)
    return pool(
        "max_pool3d", input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )


def avg_pool1d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """Take each window's mean, as in `torch.nn.functional.avg_pool1d`.

    >>> import torch, poolkit
    >>> x = torch.tensor([[1.0, 4.0, 3.0, 2.0]])
    >>> poolkit.torch.functional.avg_pool1d(x, 2)
    tensor([[2.5000, 2.5000]])
    """
    return pool(
        "avg_pool1d", input, kernel_size, stride, padding, ceil_mode, count_include_pad, None
    )


def avg_pool2d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Take each window's mean, as in `torch.nn.functional.avg_pool2d`.

    >>> import torch, poolkit
    >>> x = torch.tensor([[[1.0, 4.0], [3.0, 2.0]]])
    >>> poolkit.torch.functional.avg_pool2d(x, 2)
    tensor([[[2.5000]]])
    """
    return pool(
        "avg_pool2d",
        input,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
    )


def avg_pool3d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Take each window's mean, as in `torch.nn.functional.avg_pool3d`.

    >>> import torch, poolkit
    >>> x = torch.arange(8.0).view(1, 2, 2, 2)
    >>> poolkit.torch.functional.avg_pool3d(x, 2)
    tensor([[[[3.5000]]]])
    """
    return pool(
        "avg_pool3d",
        autocast(input),
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
    )


def adaptive_max_pool1d(
    input: Tensor, output_size: _OutputSize, return_indices: bool = False
) -> Any:
    """Take each bin's largest element, as in `torch.nn.functional.adaptive_max_pool1d`.

    >>> import torch, poolkit
    >>> x = torch.tensor([[1.0, 4.0, 3.0, 2.0]])
    >>> poolkit.torch.functional.adaptive_max_pool1d(x, 2)
    tensor([[4., 3.]])
    """
    return adaptive("adaptive_max_pool1d", input, output_size, return_indices)


def adaptive_max_pool2d(
    input: Tensor, output_size: _OutputSize, return_indices: bool = False
) -> Any:
    """Take each bin's largest element, as in `torch.nn.functional.adaptive_max_pool2d`.

    >>> import torch, poolkit
    >>> x = torch.tensor([[[1.0, 4.0], [3.0, 2.0]]])
    >>> poolkit.torch.functional.adaptive_max_pool2d(x, 1)
    tensor([[[4.]]])
    """
    return adaptive("adaptive_max_pool2d", input, output_size, return_indices)


def adaptive_max_pool3d(
    input: Tensor, output_size: _OutputSize, return_indices: bool = False
) -> Any:
    """Take each bin's largest element, as in `torch.nn.functional.adaptive_max_pool3d`.

    >>> import torch, poolkit
    >>> x = torch.arange(8.0).view(1, 2, 2, 2)
    >>> poolkit.torch.functional.adaptive_max_pool3d(x, 1)
    tensor([[[[7.]]]])
    """
    return adaptive("adaptive_max_pool3d", autocast(input), output_size, return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: _OutputSize) -> Any:
    """Take each bin's mean, as in `torch.nn.functional.adaptive_avg_pool1d`.

    >>> import torch, poolkit
    >>> x = torch.tensor([[1.0, 4.0, 3.0, 2.0]])
    >>> poolkit.torch.functional.adaptive_avg_pool1d(x, 2)
    tensor([[2.5000, 2.5000]])
    """
    return adaptive("adaptive_avg_pool1d", input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: _OutputSize) -> Any:
    """Take each bin's mean, as in `torch.nn.functional.adaptive_avg_pool2d`.

    >>> import torch, poolkit
    >>> x = torch.tensor([[[1.0, 4.0], [3.0, 2.0]]])
    >>> poolkit.torch.functional.adaptive_avg_pool2d(x, 1)
    tensor([[[2.5000]]])
    """
    return adaptive("adaptive_avg_pool2d", input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: _OutputSize) -> Any:
    """Take each bin's mean, as in `torch.nn.functional.adaptive_avg_pool3d`.

    >>> import torch, poolkit
    >>> x = torch.arange(8.0).view(1, 2, 2, 2)
    >>> poolkit.torch.functional.adaptive_avg_pool3d(x, 1)
    tensor([[[[3.5000]]]])
    """
    return adaptive("adaptive_avg_pool3d", autocast(input), output_size)


def lp_pool1d(
    input: Tensor,
    norm_type: float,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    ceil_mode: bool = False,
) -> Any:
    """Take the root of each window's sum of powers, as in `torch.nn.functional.lp_pool1d`.

    >>> import torch, poolkit
    >>> x = torch.tensor([[1.0, 4.0, 3.0, 2.0]])
    >>> poolkit.torch.functional.lp_pool1d(x, 1, 2)
    tensor([[5., 5.]])
    """
    return lp_pool("lp_pool1d", input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool2d(
    input: Tensor,
    norm_type: float,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    ceil_mode: bool = False,
) -> Any:
    """Take the root of each window's sum of powers, as in `torch.nn.functional.lp_pool2d`.

    >>> import torch, poolkit
    >>> x = torch.tensor([[[1.0, 4.0], [3.0, 2.0]]])
    >>> poolkit.torch.functional.lp_pool2d(x, 1, 2)
    tensor([[[10.]]])
    """
    return lp_pool("lp_pool2d", input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool3d(
    input: Tensor,
    norm_type: float,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    ceil_mode: bool = False,
) -> Any:
    """Take the root of each window's sum of powers, as in `torch.nn.functional.lp_pool3d`.

    >>> import torch, poolkit
    >>> x = torch.arange(8.0).view(1, 2, 2, 2)
    >>> poolkit.torch.functional.lp_pool3d(x, 1, 2)
    tensor([[[[28.]]]])
    """
    return lp_pool("lp_pool3d", input, norm_type, kernel_size, stride, ceil_mode)


def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Any:
    """Put each element at its index among zeros, as in `torch.nn.functional.max_unpool1d`.

    >>> import torch, poolkit
    >>> y, indices = torch.tensor([[4.0]]), torch.tensor([[1]])
    >>> poolkit.torch.functional.max_unpool1d(y, indices, 2)
    tensor([[0., 4.]])
    """
    return unpool("max_unpool1d", input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Any:
    """Put each element at its index among zeros, as in `torch.nn.functional.max_unpool2d`.

    >>> import torch, poolkit
    >>> y, indices = torch.tensor([[[4.0]]]), torch.tensor([[[1]]])
    >>> poolkit.torch.functional.max_unpool2d(y, indices, (1, 2))
    tensor([[[0., 4.]]])
    """
    return unpool("max_unpool2d", input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Any:
    """Put each element at its index among zeros, as in `torch.nn.functional.max_unpool3d`.

    >>> import torch, poolkit
    >>> y, indices = torch.tensor([[[[4.0]]]]), torch.tensor([[[[1]]]])
    >>> poolkit.torch.functional.max_unpool3d(y, indices, (1, 1, 2))
    tensor([[[[0., 4.]]]])
    """
    return unpool("max_unpool3d", input, indices, kernel_size, stride, padding, output_size)
