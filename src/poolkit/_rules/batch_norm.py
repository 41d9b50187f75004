"""A norm's arithmetic on its statistics, which turns it into a scale and a shift, and back."""

from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import widen
from poolkit._ir.values import F64, Value
from poolkit._problem.dtypes import DType
from poolkit._stencil.rule import Operand, Output, pointwise
from poolkit._stencil.sites import Site
from poolkit._stencil.wrapper import Wrapper

from .elementwise import Elementwise
from .moments import Moments
from .prologue import OperandGradients

PREFIX = "norm_"
"""It starts the name of each operand of these rules, which may share a pass with another."""

JOINT_GRADIENTS = {"dshift": "joint_dshift", "dscale": "joint_dscale"}
"""A norm's names for the totals of `OperandGradients`."""


@dataclass(frozen=True)
class OfStatistics(Elementwise):
    """A map over the channels, in float64. `inputs` has the name and type of each that is given.

    count: the elements of x in each channel.
    moments: whether the statistics are x's own, and so leave no trace of an offset.
    """

    eps: float
    count: float
    moments: bool
    inputs: tuple[tuple[str, DType], ...]
    outputs: tuple[Output, ...]

    def evaluate(self, given: dict[str, Value], inverse: Value) -> dict[str, Value]:
        """The results by name. `inverse` is 1 over the standard deviation."""
        raise NotImplementedError

    def _centre(self, given: dict[str, Value]) -> Value:
        """What the norm subtracts from x."""
        return given["mean"] if self.moments else given["mean"] - given["offset"]

    @property
    def operands(self) -> tuple[Operand, ...]:
        inputs = [pointwise(name, dtype) for name, dtype in self.inputs]
        return *inputs, *[output.operand for output in self.outputs]

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.results({}, site)

    def results(self, totals: dict[str, Value], site: Site) -> dict[str, Value]:
        """The bits of each output, given the `totals` of a reduction besides the inputs."""
        builder, results = site.builder, dict[str, Value]()
        zero, one = (builder.constant(F64, number) for number in (0, 1))
        given = {"scale": one, "shift": zero, "offset": zero, "joint_dscale": zero}
        given |= {JOINT_GRADIENTS.get(name, name): total.to(F64) for name, total in totals.items()}
        for name, dtype in self.inputs:
            given[name.removeprefix(PREFIX)] = widen(site.load(name), dtype).to(F64)
        found = self.evaluate(given, 1 / builder.intrinsic("sqrt", given["variance"] + self.eps))
        for output in self.outputs:
            results |= output.write(found[output.name.removeprefix(PREFIX)], site)
        return results


@dataclass(frozen=True)
class NormCoefficients(OfStatistics):
    """The one scale and shift that do what the norm and then the caller's own two do.

    Running statistics are those of x with its offset, and the variance among them is unbiased.
    """

    def evaluate(self, given: dict[str, Value], inverse: Value) -> dict[str, Value]:
        scale, variance = given["scale"] * inverse, given["variance"]
        return given | {
            "joint_scale": scale,
            "joint_shift": given["shift"] - self._centre(given) * scale,
            "running_mean": given["mean"] + given["offset"],
            "running_variance": variance * self.count / (self.count - 1),
        }


@dataclass(frozen=True)
class NormGradients(OfStatistics):
    """The gradients of the caller's operands, from those of the joint scale and shift.

    Through statistics that are its own, x gets the gradient `slope * x + intercept`.
    """

    def evaluate(self, given: dict[str, Value], inverse: Value) -> dict[str, Value]:
        dshift, scale = given["joint_dshift"], given["scale"] * inverse
        dscale = (given["joint_dscale"] - self._centre(given) * dshift) * inverse
        share = -scale / self.count
        slope = share * dscale * inverse
        return {
            "joint_scale": scale,
            "dscale": dscale,
            "dshift": dshift,
            "doffset": inverse.builder.constant(F64, 0) if self.moments else dshift * scale,
            "slope": slope,
            "intercept": share * dshift - slope * given["mean"],
        }


@dataclass(frozen=True)
class Followed(Wrapper):
    """A reduction whose totals go straight into the map `after`, which saves that one's launch."""

    rule: Moments | OperandGradients
    after: OfStatistics

    @property
    def added(self) -> tuple[Operand, ...]:
        return self.after.operands

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.after.results(self.rule.totals(state), site)
