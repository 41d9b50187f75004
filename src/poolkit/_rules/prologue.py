"""The prologue's arithmetic, and the wrappers that add it and its gradient to any other rule."""

from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import arithmetic, narrow, storage, widen
from poolkit._ir.elementary import multiply_add
from poolkit._ir.values import Number, Type, Value, equal, select
from poolkit._problem.activations import Activation
from poolkit._problem.dtypes import DType
from poolkit._stencil.rule import Operand, Output, Rule, pointwise, source, uniform
from poolkit._stencil.sites import Site
from poolkit._stencil.wrapper import Wrapper

from .activations import activate, activation_gradient
from .extremum import Extremum

# An exponential's code, as a multiple of a sum's.
_SMOOTH_CODE_SIZE = 3


@dataclass(frozen=True)
class Transform:
    """`activation(x * scale + shift)` for elements of `dtype`, given the operands' types."""

    dtype: DType
    activation: Activation | None = None
    scale: DType | None = None
    shift: DType | None = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        dtypes = {"scale": self.scale, "shift": self.shift}
        return tuple(uniform(name, dtype) for name, dtype in dtypes.items() if dtype)

    @property
    def code_size(self) -> int:
        return _SMOOTH_CODE_SIZE if self.activation and not self.activation.clips else 1

    def _operand(self, site: Site, name: str, dtype: DType) -> Value:
        return widen(site.load(name), dtype).to(arithmetic(self.dtype))

    def scaled(self, number: Value, site: Site) -> Value:
        return number * self._operand(site, "scale", self.scale) if self.scale else number

    def _affine(self, x: Value, site: Site) -> Value:
        if not self.shift:
            return self.scaled(x, site)
        shift = self._operand(site, "shift", self.shift)
        if not self.scale:
            return x + shift
        return multiply_add(x, self._operand(site, "scale", self.scale), shift)

    def before(self, bits: Value, site: Site) -> Value:
        """`x * scale + shift`, from the bits of x."""
        return self._affine(widen(bits, self.dtype), site)

    def activated(self, number: Value) -> Value:
        return activate(self.activation, number) if self.activation else number

    def applied(self, bits: Value, site: Site) -> Value:
        """The bits of the element that is pooled, from those of x."""
        return narrow(self.activated(self.before(bits, site)), self.dtype)

    def before_activation(self, gradient: Value, x: Value, site: Site) -> Value:
        """The gradient of `x * scale + shift`, from that of the element that was pooled."""
        if not self.activation:
            return gradient
        number = self._affine(x, site)
        if self.activation.clips:  # judged as it was pooled, which is rounded
            rounded = widen(narrow(number, self.dtype), self.dtype)
            return activation_gradient(self.activation, gradient, rounded)
        # An element that took no part, such as a skipped NaN, has no gradient whatever its slope.
        sloped = activation_gradient(self.activation, gradient, number)
        return select(equal(gradient, 0), 0, sloped)


@dataclass(frozen=True)
class Transformed(Wrapper):
    """`rule`, which sees each element of its operand "x" transformed."""

    transform: Transform

    @property
    def added(self) -> tuple[Operand, ...]:
        return self.transform.operands

    @property
    def code_size(self) -> int:
        return max(self.rule.code_size, self.transform.code_size)

    def _view(self, site: Site) -> Site:
        return site.through("x", lambda bits: self.transform.applied(bits, site))

    def read(self, site: Site) -> State:
        return self.rule.read(self._view(site))

    def pointwise(self, site: Site) -> State:
        return self.rule.pointwise(self._view(site))

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.rule.finish(state, self._view(site))


@dataclass(frozen=True)
class RoundedLast(Transformed):
    """A `rule` that selects among float32, for an "x" and a "y" of the transform's 16-bit type."""

    activates_last: bool

    @property
    def operands(self) -> tuple[Operand, ...]:
        type = storage(self.transform.dtype)
        return *[operand._replace(type=type) for operand in self.rule.operands], *self.added

    def _view(self, site: Site) -> Site:
        def unrounded(bits: Value) -> Value:
            number = self.transform.before(bits, site)
            return number if self.activates_last else self.transform.activated(number)

        return site.through("x", unrounded)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        y = self.rule.finish(state, site)["y"]
        y = self.transform.activated(y) if self.activates_last else y
        return {"y": narrow(y, self.transform.dtype)}


@dataclass(frozen=True)
class Clipped(Wrapper):
    """A selecting `rule` whose result "y" is clipped. A clipped result has no winner."""

    dtype: DType
    activation: Activation

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        results = self.rule.finish(state, site)
        y = widen(results["y"], self.dtype)
        results["y"] = narrow(activate(self.activation, y), self.dtype)
        if "winners" in results:
            slope = activation_gradient(self.activation, site.builder.constant(y.type, 1), y)
            results["winners"] = select(slope > 0, results["winners"], -1)
        return results


@dataclass(frozen=True)
class KeepsWon(Wrapper):
    """A `rule` round an extremum, which also writes to "won" the element of x that won.

    The last field of its state holds that as it was before any transform, in the type `carried`.
    Where no tap beats the worst key, it may be any number.
    """

    dtype: DType
    carried: Type

    @property
    def added(self) -> tuple[Operand, ...]:
        return (Output("won", self.dtype).operand,)

    @property
    def state(self) -> tuple[Type, ...]:
        return *self.rule.state, self.carried

    @property
    def _widens(self) -> bool:
        return self.carried != storage(self.dtype)

    def identity(self, builder: Builder) -> State:
        return *self.rule.identity(builder), builder.constant(self.carried, 0)

    def read(self, site: Site) -> State:
        bits = site.load("x")
        return *self.rule.read(site), widen(bits, self.dtype) if self._widens else bits

    def mask(self, state: State, valid: Value) -> State:
        return *self.rule.mask(state[:-1], valid), state[-1]

    def offset_index(self, state: State, offset: Number) -> State:
        return *self.rule.offset_index(state[:-1], offset), state[-1]

    def _won(self, a: State, b: State, ordered: bool) -> Value:
        extremum = self.rule
        while isinstance(extremum, Wrapper):
            extremum = extremum.rule
        assert isinstance(extremum, Extremum)
        return select(extremum.wins(b, a, ordered), b[-1], a[-1])

    def combine(self, a: State, b: State) -> State:
        return *self.rule.combine(a[:-1], b[:-1]), self._won(a, b, ordered=True)

    def merge(self, a: State, b: State) -> State:
        return *self.rule.merge(a[:-1], b[:-1]), self._won(a, b, ordered=False)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        won = narrow(state[-1], self.dtype) if self._widens else state[-1]
        return self.rule.finish(state[:-1], site) | {"won": won}


@dataclass(frozen=True)
class Chained(Wrapper):
    """A `rule` that writes the pooled elements' gradient to `name`, followed by the chain rule.

    It reads x as "input". With `moments`, x also has a gradient through its own statistics, which
    is `slope * x + intercept`.
    """

    name: str
    transform: Transform
    moments: bool

    @property
    def _reads_input(self) -> bool:
        return self.moments or bool(self.transform.activation)

    @property
    def added(self) -> tuple[Operand, ...]:
        dtype = self.transform.dtype
        x = [pointwise("input", dtype)] if self._reads_input else []
        line = [Operand(name, arithmetic(dtype), "uniform") for name in ("slope", "intercept")]
        return *x, *self.transform.operands, *(line if self.moments else [])

    @property
    def code_size(self) -> int:
        return max(self.rule.code_size, self.transform.code_size)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        transform, dtype = self.transform, self.transform.dtype
        gradient = site.unrounded(self.rule.finish(state, site)[self.name], dtype)
        if self._reads_input:
            x = widen(site.load("input"), dtype)
            gradient = transform.before_activation(gradient, x, site)
        gradient = transform.scaled(gradient, site)
        if self.moments:
            gradient += multiply_add(x, site.load("slope"), site.load("intercept"))
        return {self.name: narrow(gradient, dtype)}


@dataclass(frozen=True)
class OperandGradients(Rule):
    """The sums of g and of g * x, where g is the gradient of `x * scale + shift`.

    "gradient" holds that of the pooled elements. With `winners`, the sources are a selecting
    pool's outputs, "x" has the elements that won, and an output with no winner adds nothing.
    """

    transform: Transform
    total: Type
    outputs: tuple[Output, ...]
    """Any of "dscale" and "dshift"."""
    products: bool
    """Whether it adds up g * x too."""
    winners: DType | None = None

    @property
    def reads_x(self) -> bool:
        return self.products or bool(self.transform.activation)

    @property
    def operands(self) -> tuple[Operand, ...]:
        dtype = self.transform.dtype
        x = [source("x", dtype)] if self.reads_x else []
        winners = [source("winners", self.winners)] if self.winners else []
        results = [output.operand for output in self.outputs]
        uniforms = self.transform.operands if self.transform.activation else ()
        return source("gradient", dtype), *x, *winners, *results, *uniforms

    @property
    def state(self) -> tuple[Type, ...]:
        return (self.total,) * (1 + self.products)

    @property
    def code_size(self) -> int:
        return self.transform.code_size

    def read(self, site: Site) -> State:
        dtype = self.transform.dtype
        lost: Number = False
        gradient = widen(site.load("gradient"), dtype)
        x = widen(site.load("x"), dtype) if self.reads_x else gradient
        if self.winners:
            lost = equal(site.load("winners"), site.builder.constant(storage(self.winners), -1))
        return self.terms(gradient, x, site, lost)

    def terms(self, gradient: Value, x: Value, site: Site, lost: Number = False) -> State:
        """The state of one element and its gradient, which counts for nothing where `lost`."""
        gradient = self.transform.before_activation(gradient, x, site)
        idle = equal(gradient, 0) | lost  # such as a skipped NaN, which must not spoil the sum
        # Selecting any earlier would give AVX-512 masked loads, which are several times slower.
        gradient = gradient.to(self.total)
        terms = [gradient, gradient * x.to(self.total)] if self.products else [gradient]
        return tuple(select(idle, 0, term) for term in terms)

    def totals(self, state: State) -> dict[str, Value]:
        return dict(zip(("dshift", "dscale"), state, strict=False))

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        totals, results = self.totals(state), dict[str, Value]()
        for output in self.outputs:
            results |= output.write(totals[output.name], site)
        return results
