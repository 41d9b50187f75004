"""Eager calls of jobs that take several tensors, which go round the dispatcher.

A warm call is one native function, which finds the plan by the tensors' layouts. Python checks the
arguments and makes the job only for layouts that are new.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor, is_grad_enabled

from poolkit._engine import Call, expanded
from poolkit._problem.bounded_cache import BoundedCache
from poolkit._problem.jobs import Job
from poolkit._problem.layout import Order

from ._direct import run_on_all
from ._eager import is_eager, is_plain, unused_numbers
from ._index_check import IndexCheck
from ._internals import SingleLevelFunction, may_be_in_transform
from ._kernels import Bound, publish
from ._memory import signature


class Reverse(NamedTuple):
    """How a call is differentiated.

    kept: what `job` takes after dy, by position among the call's arguments followed by its outputs.
    positions: for each output of `job`, that of the argument whose gradient it is.
    watched: gives those outputs from dy and what was kept, where PyTorch must see the call.
    record: if given, the `apply` of a subclass of `FusedPool`, whose name autograd then shows.
    """

    job: Job
    kept: Sequence[int]
    positions: Sequence[int]
    watched: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]
    record: Callable[..., Sequence[Tensor]] | None = None


class Recipe(NamedTuple):
    """What a call does for arguments of some layouts.

    inputs: the positions of the job's inputs among the arguments. They may lack dimensions of 1.
    results: how many of its first outputs the caller gets.
    shapes: if given, those that the outputs are to have, which may also lack dimensions of 1.
    check: what the last input must pass before each run.
    """

    job: Job
    inputs: Sequence[int]
    order: Order
    results: int
    reverse: Reverse | None = None
    shapes: Sequence[Sequence[int]] | None = None
    check: IndexCheck | None = None


Spelling = tuple[Any, ...]
"""A function and its first arguments. Given next whether any tensor needs a gradient, and then the
tensors, it gives a `Recipe`, or None if it declines them."""

_numbers: BoundedCache[Spelling, int] = BoundedCache(1024)


def _with_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A needless view would change the stride of a batch of 1, and so its memory format."""
    return tensor if tensor.shape == shape else tensor.view(shape)


class _BoundJob:
    """A recipe bound to the layouts of some tensors."""

    def __init__(self, recipe: Recipe, tensors: Sequence[Any]) -> None:
        self.recipe, self.results, self.reverse = recipe, recipe.results, recipe.reverse
        inputs = [tensors[position].detach() for position in recipe.inputs]
        self.call = Call(recipe.job, expanded(recipe.job, inputs), order=recipe.order)
        if reverse := recipe.reverse:
            self.gradient: Spelling = (self._gradient_recipe,)
            self.shapes = [tensors[position].shape for position in reverse.positions]

    def _gradient_recipe(self, _: bool, *tensors: Tensor) -> Recipe:
        assert self.reverse
        inputs, order = range(len(tensors)), self.recipe.order
        return Recipe(self.reverse.job, inputs, order, len(self.shapes), shapes=self.shapes)

    def run(self, key: bytes, alpha: float, tensors: Sequence[Any]) -> list[Tensor]:
        """Do a call in Python, and let native code do the next one that has this key."""
        positions, shapes, check = self.recipe.inputs, self.recipe.shapes, self.recipe.check
        if check:
            check(tensors[positions[-1]])
        outputs = self.call([tensors[n] for n in positions], alpha=alpha, beta=1 - alpha)
        if shapes:
            outputs = [*map(_with_shape, outputs, shapes)]
        if key:
            present = [n for n, tensor in enumerate(tensors) if tensor is not None]
            publish(key, Bound(self.call, [*map(present.index, positions)], check), outputs, self)
        return outputs


_bound: BoundedCache[Hashable, _BoundJob] = BoundedCache(1024)


def _bind(spelling: Spelling, tensors: Sequence[Tensor | None]) -> _BoundJob | None:
    present = [tensor for tensor in tensors if tensor is not None]
    if not all(map(is_plain, present)) or 0 in present[0].shape:
        return None
    needs = [tensor.requires_grad and is_grad_enabled() for tensor in present]
    key = spelling, *needs, *[None if each is None else signature(each) for each in tensors]
    if bound := _bound.get(key):
        return bound
    describe, *values = spelling
    recipe = describe(*values, any(needs), *tensors)
    return _bound.keep(key, _BoundJob(recipe, tensors)) if recipe else None


def run_eagerly(spelling: Spelling, alpha: float, *tensors: Any) -> Sequence[Tensor] | None:
    """The results; or None, with nothing done, if they must come from PyTorch's dispatcher.

    Any tensor but the first may be None. The job's beta is `1 - alpha`.
    """
    if not is_eager(tensors[0]) or may_be_in_transform():
        return None
    number = _numbers.get(spelling) or _numbers.keep(spelling, next(unused_numbers))
    outputs = run_on_all(number, float(alpha), *tensors) if run_on_all else b""
    if type(outputs) is list:
        bound = outputs.pop()
    elif bound := _bind(spelling, tensors):
        outputs = bound.run(outputs, float(alpha), tensors)
    else:
        return None
    if bound.reverse:
        return (bound.reverse.record or _record)(bound, outputs, *tensors)
    return cast(list[Tensor], outputs)[: bound.results]


class FusedPool(SingleLevelFunction):
    """The node in autograd's graph of a call that has already run."""

    @staticmethod
    def forward(ctx: Any, bound: Any, outputs: list[Tensor], *tensors: Tensor | None) -> Any:
        arrays, ctx.bound = (*tensors, *outputs), bound
        ctx.save_for_backward(*map(arrays.__getitem__, bound.reverse.kept))
        ctx.set_materialize_grads(False)
        return tuple(outputs[: bound.results])

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: Any) -> Any:
        bound = ctx.bound
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if dy is not None:
            saved = ctx.saved_tensors
            found = None if is_grad_enabled() else run_eagerly(bound.gradient, 1.0, dy, *saved)
            if found is None:
                found = [*map(_with_shape, bound.reverse.watched(dy, saved), bound.shapes)]
            for position, gradient in zip(bound.reverse.positions, found, strict=True):
                gradients[2 + position] = gradient
        return tuple(gradients)


_record: Callable[..., Sequence[Tensor]] = FusedPool.apply
