"""A norm's arithmetic on its statistics, which turns it into a scale and a shift, and back."""

from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import widen
from poolkit._ir.values import F64, Value
from poolkit._problem.dtypes import DType
from poolkit._stencil.rule import Operand, Output, pointwise
from poolkit._stencil.sites import Site

from .elementwise import Elementwise


@dataclass(frozen=True)
class _OfStatistics(Elementwise):
    """A map over the channels, in float64. `inputs` has the name and type of each that is given."""

    eps: float
    inputs: tuple[tuple[str, DType], ...]
    outputs: tuple[Output, ...]

    def evaluate(self, given: dict[str, Value], inverse: Value) -> dict[str, Value]:
        """The results by name. `inverse` is 1 over the standard deviation."""
        raise NotImplementedError

    @property
    def operands(self) -> tuple[Operand, ...]:
        inputs = [pointwise(name, dtype) for name, dtype in self.inputs]
        return *inputs, *[output.operand for output in self.outputs]

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        builder, results = site.builder, dict[str, Value]()
        given = {"scale": builder.constant(F64, 1), "shift": builder.constant(F64, 0)}
        given |= {name: widen(site.load(name), dtype).to(F64) for name, dtype in self.inputs}
        found = self.evaluate(given, 1 / builder.intrinsic("sqrt", given["variance"] + self.eps))
        for output in self.outputs:
            results |= output.write(found[output.name], site)
        return results


@dataclass(frozen=True)
class NormCoefficients(_OfStatistics):
    """The one scale and shift that do what the norm and then the caller's own two do."""

    def evaluate(self, given: dict[str, Value], inverse: Value) -> dict[str, Value]:
        scale = given["scale"] * inverse
        return {"joint_scale": scale, "joint_shift": given["shift"] - given["mean"] * scale}


@dataclass(frozen=True)
class NormGradients(_OfStatistics):
    """The gradients of the caller's scale and shift, from those of the joint ones.

    Through statistics of `count` elements, x gets the gradient `slope * x + intercept`.
    """

    count: float

    def evaluate(self, given: dict[str, Value], inverse: Value) -> dict[str, Value]:
        dshift = given["joint_dshift"]
        dscale = (given["joint_dscale"] - given["mean"] * dshift) * inverse
        share = -(given["scale"] * inverse) / self.count
        slope = share * dscale * inverse
        intercept = share * dshift - slope * given["mean"]
        return {"dscale": dscale, "dshift": dshift, "slope": slope, "intercept": intercept}
