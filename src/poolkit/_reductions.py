"""The table of reductions, which `import poolkit` registers.

To add a reduction:

1. Write its rule in `_rules/`, and in `_plan/reductions/` a `Lowering`, which builds that rule for
   a problem and adds the passes of its gradient.
2. Add its row here. `Pool` then runs it, forward and backward, on every array type and device.
3. Specify it in `_reference.py`, which shares no code with the kernels that it judges.

A new option is also a field of `Pool` and of `Reduction`, and in `_options.py` has a cleaner and a
place in `OF_REDUCTION`. Borders, masks and `min_count` need nothing of a reduction. If the gradient
reads x, PyTorch's forward mode needs a formula in `torch/_nonlinear.py`.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from ._problem.dtypes import mean_dtype, sum_dtype
from ._problem.kinds import KINDS, Kind, Residual
from ._problem.problem import Reduction

if TYPE_CHECKING:
    from ._plan.reductions import Lowering

# Past this order, the p-th root of any number of taps is 1 to the last bit.
_INFINITE_P = 2.0**60


# Lowerings are imported on first use, so that importing poolkit does not load the code generator.
def _extrema() -> "Lowering":
    from ._plan.reductions import extrema

    return extrema.LOWERING


def _sums() -> "Lowering":
    from ._plan.reductions import sums

    return sums.LOWERING


def _norms() -> "Lowering":
    from ._plan.reductions import norms

    return norms.LOWERING


def _variances() -> "Lowering":
    from ._plan.reductions import variances

    return variances.LOWERING


def _quantiles() -> "Lowering":
    from ._plan.reductions import order

    return order.QUANTILE


def _modes() -> "Lowering":
    from ._plan.reductions import order

    return order.MODE


def _sum_residual(reduction: Reduction) -> Residual:
    """Only x tells which elements were skipped."""
    return "input" if reduction.skip_nan else "nothing"


_EXTREMUM = Kind(
    options=("return_indices",),
    result=lambda dtype: dtype,
    residual=lambda reduction: "input" if reduction.all_ties else "winners",
    lowering=_extrema,
    selects=lambda _: True,
    monotone=True,
    separable=True,
)

_SPREAD = Kind(
    options=("ddof",),
    result=mean_dtype,
    residual=lambda _: "input",
    lowering=_variances,
    curved=True,
    skips=False,
)

_MEDIAN = Kind(
    options=("method", "dtype"),
    result=mean_dtype,
    residual=lambda _: "input",
    lowering=_quantiles,
    keeps_dtype=lambda reduction: not reduction.interpolates,
    whole_window=True,
)

KINDS.update(
    max=_EXTREMUM,
    min=_EXTREMUM,
    avg=Kind(
        options=("count_include_pad", "divisor", "dtype"),
        result=mean_dtype,
        residual=_sum_residual,
        lowering=_sums,
    ),
    sum=Kind(options=("dtype",), result=sum_dtype, residual=_sum_residual, lowering=_sums),
    lp=Kind(
        options=("p",),
        result=mean_dtype,
        residual=lambda _: "input",
        lowering=_norms,
        selects=lambda reduction: reduction.p > _INFINITE_P,
        monotone=True,
        separable=True,
        curved=True,
    ),
    var=_SPREAD,
    std=_SPREAD,
    median=_MEDIAN,
    quantile=replace(_MEDIAN, options=("q", *_MEDIAN.options)),
    mode=Kind(
        options=(),
        result=lambda dtype: dtype,
        residual=lambda _: "input",
        lowering=_modes,
        differentiable=False,
        whole_window=True,
    ),
)
