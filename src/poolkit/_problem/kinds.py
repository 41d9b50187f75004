"""What every layer may know of a kind of reduction. `poolkit._reductions` has the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from .dtypes import DType

if TYPE_CHECKING:
    from .problem import Reduction

Residual = Literal["nothing", "winners", "input"]
"""What a backward pass needs from its forward pass."""


@dataclass(frozen=True)
class Kind:
    """One row of the table of reductions.

    options: the options of `Pool` that it takes, besides those that every kind takes.
    result: y's dtype for x's, unless the caller names one.
    residual: what the backward pass needs, given the options.
    lowering: imports and returns the `Lowering` that has its rule and its gradient.
    selects: whether, given the options, each result comes from one element, the window's winner.
    monotone: along an axis, a later window's winner never lies before an earlier window's.
    separable: the winner can be found one axis at a time.
    curved: the gradient varies smoothly with x, so that there is a second derivative.
    skips: its rule leaves NaN out when asked to. Any other gets a wrapper that does.
    keeps_dtype: whether, given the options, y has x's dtype in spite of `result`.
    differentiable: it has a gradient.
    whole_window: its rules take each window at once, so no wrapper can change what they read.
    """

    options: tuple[str, ...]
    result: Callable[[DType], DType]
    residual: Callable[["Reduction"], Residual]
    lowering: Callable[[], Any]
    selects: Callable[["Reduction"], bool] = lambda _: False
    monotone: bool = False
    separable: bool = False
    curved: bool = False
    skips: bool = True
    keeps_dtype: Callable[["Reduction"], bool] = lambda _: False
    differentiable: bool = True
    whole_window: bool = False


KINDS: dict[str, Kind] = {}
"""The rows by name. `poolkit._reductions` adds them, since they name the layers above this one."""
