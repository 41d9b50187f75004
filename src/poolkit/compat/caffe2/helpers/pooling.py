"""Functions that add a pooling operator to a model's net."""

from typing import Any

from poolkit._problem import arguments

from .._definitions import blob_name
from ..core import BlobReference
from ..model_helper import ModelHelper

__all__ = ["average_pool", "max_pool", "max_pool_with_index"]


def checked(model: Any) -> ModelHelper:
    if not isinstance(model, ModelHelper):
        raise TypeError(f"model is {model!r}, but must be a ModelHelper")
    return model


def _add(
    type: str, model: Any, blob_in: str, blob_out: str, use_cudnn: Any, args: dict[str, Any]
) -> BlobReference:
    if arguments.flag(use_cudnn, "use_cudnn"):
        args["engine"] = "CUDNN"
    y: BlobReference = getattr(checked(model).net, type)(blob_in, blob_out, **args)
    return y


def max_pool(
    model: ModelHelper,
    blob_in: str,
    blob_out: str,
    use_cudnn: bool = False,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Add a `MaxPool` to the model's net. `use_cudnn` sets its engine to "CUDNN".

    >>> max_pool(ModelHelper(), "x", "y", kernel=3, stride=2)
    BlobReference("y")
    """
    return _add("MaxPool", model, blob_in, blob_out, use_cudnn, {"order": order, **kwargs})


def average_pool(
    model: ModelHelper,
    blob_in: str,
    blob_out: str,
    use_cudnn: bool = False,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Add an `AveragePool` to the model's net. `use_cudnn` sets its engine to "CUDNN".

    >>> average_pool(ModelHelper(), "x", "y", global_pooling=True)
    BlobReference("y")
    """
    return _add("AveragePool", model, blob_in, blob_out, use_cudnn, {"order": order, **kwargs})


def max_pool_with_index(
    model: ModelHelper, blob_in: str, blob_out: str, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """Add a `MaxPoolWithIndex`, whose second output is the blob `blob_out + "_index"`.

    >>> max_pool_with_index(ModelHelper(), "x", "y", kernel=2)
    BlobReference("y")
    """
    y = BlobReference(blob_name(blob_out, "blob_out"))
    checked(model).net.MaxPoolWithIndex(blob_in, [y, y + "_index"], order=order, **kwargs)
    return y
