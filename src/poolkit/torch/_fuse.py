"""`fuse`: a model whose forward pass is a traced and rewritten graph of another's."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from ._internals import CHILDREN, has_hooks, structure_of
from ._matching import POOLING_MODULES
from ._rewriting import rewrite

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


def fuse(model: nn.Module) -> nn.Module:
    """A module that shares the model's parameters, buffers and submodules, and fuses its chains.

    A chain is a batch norm, an activation or both before a max or mean pool; or maxima of maxima
    that are concatenated with their input. The model must be one that `torch.fx` can trace.

    >>> import torch, poolkit
    >>> from torch import nn
    >>> model = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)).eval()
    >>> x = torch.randn(2, 3, 4, 4)
    >>> torch.allclose(poolkit.torch.fuse(model)(x), model(x))
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    return model if isinstance(model, FusedModule) else FusedModule(model)


def _context() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))


class _Tracer(fx.Tracer):
    """It refuses what `torch.fx` would drop from the graph in silence."""

    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        self._context = _context()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        opaque = has_hooks(m) or type(m) in POOLING_MODULES
        return opaque or super().is_leaf_module(m, module_qualified_name)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _context() != self._context:
            raise ValueError("its forward pass switches autograd or autocast")
        return super().create_node(*args, **kwargs)


@contextlib.contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    """Undo and refuse the effects that a graph does not record."""
    before = [(module, dict(vars(module))) for module in model.modules()]
    random_state, changed = torch.get_rng_state(), []
    try:
        yield
    finally:
        for module, attributes in before:
            for name, value in list(vars(module).items()):
                if attributes.get(name, model) is not value and "_constant" not in name:
                    changed.append(name)
                    del vars(module)[name]
            vars(module).update(attributes)
        drew = not torch.equal(torch.get_rng_state(), random_state)
        torch.set_rng_state(random_state)
    if changed:
        raise ValueError(f"its forward pass sets the attribute {changed[0]}")
    if drew:
        raise ValueError("its forward pass draws random numbers whose shape is no input's")


@contextlib.contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = training
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _untraceable(model: nn.Module, reason: object) -> ValueError:
    return ValueError(
        f"model is a {type(model).__name__} that torch.fx cannot trace ({reason}): "
        'use torch.compile(model, backend="poolkit") instead'
    )


def _as_function(model: nn.Module, graph: fx.Graph) -> Callable[..., Any]:
    """The graph as a function of a module like `model`, and then of its own arguments.

    It finds each submodule in its parent's dictionary. As an attribute that takes a microsecond.
    """
    nodes = list(graph.nodes)
    with graph.inserting_before(nodes[0]):
        found = {"": graph.placeholder("fused_module")}
    submodules = dict(model.named_modules(remove_duplicate=False))

    def find(path: str) -> fx.Node:
        parent, _, name = path.rpartition(".")
        if path in submodules and path not in found:
            children = graph.call_function(getattr, (find(parent), CHILDREN))
            found[path] = graph.call_function(operator.getitem, (children, name))
        return found.get(path) or graph.call_function(getattr, (find(parent), name))

    for node in nodes:
        if node.op in ("get_attr", "call_module"):
            with graph.inserting_before(node):
                result = find(node.target)
                if node.op == "call_module":
                    result = graph.call_method("__call__", (result, *node.args), node.kwargs)
            node.replace_all_uses_with(result)
            graph.erase_node(node)
    return functools.partial(type(fx.GraphModule(nn.Module(), graph)).forward, None)


class _Latest(NamedTuple):
    """The graph of the last call, and copies of all that it depends on."""

    fixed: Hashable
    structures: list[Any]
    forward: Callable[..., Any]


class FusedModule(nn.Module):
    """What `fuse` gives.

    A trace depends on each module's mode, hooks and children, and on any argument that is None or
    a bool. So there is one graph for each combination of those that has been met.
    """

    _model: nn.Module
    _forwards: dict[Hashable, Callable[..., Any]]
    _latest: _Latest | None

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Its parameters, buffers, submodules and hooks are in the very dictionaries of the model.
        shared = {name: vars(model)[name] for name in vars(self)}
        vars(self).update(shared, _model=model, _forwards={}, _latest=None)
        self._signature = inspect.signature(model.forward)
        parameters = self._signature.parameters.values()
        if any(each.kind in _VARIADIC for each in parameters):
            raise _untraceable(model, "its forward pass takes *args or **kwargs")
        self._count = len(parameters)
        self._watched = list(model.modules())
        defaults = [each.default for each in parameters]
        for training in True, False:
            with _in_mode(model, training):
                self._forward_for(defaults)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self._count:
            call = self._signature.bind(*args, **kwargs)
            call.apply_defaults()
            args = tuple(call.arguments.values())
        return self._forward_for(args)(self, *args)

    def _forward_for(self, args: Any) -> Callable[..., Any]:
        fixed = tuple(
            [(n, each) for n, each in enumerate(args) if each is None or type(each) is bool]
        )
        if is_dynamo_compiling():
            return self._look_up(fixed)
        # Comparing takes a fraction of the time that making a key does.
        latest, structures = self._latest, [*map(structure_of, self._watched)]
        if not (latest and latest.fixed == fixed and latest.structures == structures):
            forward = self._look_up(fixed)
            copies = [(mode, *map(dict, rest)) for mode, *rest in map(structure_of, self._watched)]
            latest = self._latest = _Latest(fixed, copies, forward)
        return latest.forward

    def _look_up(self, fixed: Hashable) -> Callable[..., Any]:
        forward = self._forwards.get(self._key(fixed))
        if forward is None:
            if (modules := list(self._model.modules())) != self._watched:
                self._watched, self._forwards = modules, {}
                # Deleting from a `Sequential` gives it a new dictionary.
                vars(self)[CHILDREN] = vars(self._model)[CHILDREN]
            forward = self._forwards[self._key(fixed)] = self._trace(fixed)
        return forward

    def _key(self, fixed: Hashable) -> Hashable:
        return fixed, *[
            (module.training, has_hooks(module), *map(id, module._modules.values()))
            for module in self._watched
        ]

    def _trace(self, fixed: Any) -> Callable[..., Any]:
        model, names = self._model, list(self._signature.parameters)
        try:
            with _unchanged(model):
                graph = _Tracer().trace(model, {names[n]: value for n, value in fixed} or None)
        except Exception as error:
            raise _untraceable(model, error) from error
        rewrite(model, graph)
        return _as_function(model, graph)

    def train(self, mode: bool = True) -> "FusedModule":
        self._model.train(mode)
        self.training = self._model.training
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A model may override this, to read extra state or an older layout."""
        self._model._load_from_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The model's other attributes and methods are this module's too."""
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self._model, name)

    def __getstate__(self) -> Any:
        return vars(self) | {"_forwards": {}, "_latest": None}
