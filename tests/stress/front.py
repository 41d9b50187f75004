"""What the stress run asks of each way into poolkit."""

from dataclasses import replace

from support.cases import FLOATS

from poolkit._problem.axis import Bins
from poolkit._problem.memo import cached_property

from .trial import Trial


class Front:
    """By default a max or mean of floats, over plain windows with even padding.

    A slow front takes only a `share` of a layer's shapes.
    """

    families = (None,)
    kinds, dtypes, ranks = ("max", "avg"), FLOATS, (1, 2, 3, 4)
    adapts = False

    def __init__(self, name, device, arrays, share=1.0):
        self.name, self.device, self._arrays, self.share = name, device, arrays, share

    @cached_property
    def arrays(self):
        return self._arrays(self.device)

    def narrowed(self, problem):
        """A problem like this one that the front can state, or None. Its sizes do not matter."""
        bins = [isinstance(axis, Bins) for axis in problem.axes]
        if (
            problem.reduction.kind not in self.kinds
            or len(bins) not in self.ranks
            or (any(bins) and not (all(bins) and self.adapts))
        ):
            return None
        axes = [self.axis(axis, problem) for axis in problem.axes]
        problem = replace(problem, axes=tuple(axes))
        problem = replace(problem, reduction=self.reduction(problem), result=self.result(problem))
        held = {problem.dtype, problem.result} <= set(self.dtypes) & set(self._arrays.dtypes)
        return problem if held and problem.reduction else None

    def axis(self, axis, problem):
        return replace(axis, dilation=1, after=axis.before)

    def result(self, problem):
        return problem.dtype

    def roundings(self, problem):
        return ["floor"]

    def takes(self, layer):
        return True

    def check(self, case, layer, shared):
        """The results that it compared, and the schedules that it launched by itself."""
        trial = Trial(case, layer, self.arrays)
        self.run(trial, ceil=layer.rounding != "floor")
        trial.expect_no_stray_writes()
        return trial.compared, []
