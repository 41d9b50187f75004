"""`ModelHelper`: a net, with the default arguments that `brew` gives its operators."""

from collections.abc import Mapping
from typing import Any

from .core import BlobReference, Net

__all__ = ["ModelHelper"]


class ModelHelper:
    """A `net`, a `param_init_net` and an `arg_scope`, which the argument of that name updates.

    No operator here has parameters, so `params` stays empty and the options on them do nothing.

    >>> ModelHelper(arg_scope={"order": "NHWC"}).arg_scope
    {'order': 'NHWC', 'use_cudnn': True, 'cudnn_exhaustive_search': False}
    """

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,
        skip_sparse_optim: bool = False,
        param_model: "ModelHelper | None" = None,
        arg_scope: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(arg_scope, Mapping | None):
            raise TypeError(f"arg_scope is {arg_scope!r}, but must be a dict")
        if not isinstance(param_model, ModelHelper | None):
            raise TypeError(f"param_model is {param_model!r}, but must be a ModelHelper")
        self.name = name or "model"
        self.net = Net(self.name)
        self.param_init_net: Net = (
            param_model.param_init_net if param_model else Net(self.name + "_init")
        )
        self.params: list[BlobReference] = param_model.params if param_model else []
        self.arg_scope = {
            "order": "NCHW",
            "use_cudnn": True,
            "cudnn_exhaustive_search": False,
            **(arg_scope or {}),
        }
        self._has_gradients = False

    def AddGradientOperators(self, ys: Any, skip: int = 0) -> dict[BlobReference, BlobReference]:
        """`net.AddGradientOperators`, which a model takes only once."""
        if self._has_gradients:
            raise RuntimeError(f"AddGradientOperators was already called on model {self.name}")
        gradients = self.net.AddGradientOperators(ys, skip)
        self._has_gradients = True
        return gradients
