"""Public names and signatures are kept for ever, so each is pinned in data/public_names.txt.

After adding to them, run `python tests/test_public_names.py`. A line that this removes or changes
is a broken promise, unless it only gained an optional parameter.
"""

import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest

import poolkit

PINNED = Path(__file__).parent / "data" / "public_names.txt"


def public_modules():
    root = Path(poolkit.__file__).parent
    for path in root.rglob("*.py"):
        parts = path.relative_to(root.parent).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        if "._" not in name:
            yield name


def parameters(function):
    """Without annotations, which callers cannot depend on."""
    found = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in found])
    return re.sub(r" at 0x\w+", "", str(bare))


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "poolkit"


def members(cls):
    """The public attributes that poolkit's own classes give it, and its protocols."""
    names = {name for base in filter(is_ours, cls.__mro__) for name in vars(base)}
    protocols = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")
    return sorted(name for name in names if not name.startswith("_") or name in protocols)


def describe(name, thing):
    if isinstance(thing, enum.EnumType):
        yield from (f"{name}.{key} = {each.value!r}" for key, each in thing.__members__.items())
    elif inspect.isclass(thing) and is_ours(thing):
        # A subclass of a built-in type that adds no constructor has no signature.
        built = any(map(inspect.isfunction, (thing.__init__, thing.__new__)))
        yield name + (parameters(thing) if built else "")
        for member in members(thing):
            value = getattr(thing, member)
            yield f"{name}.{member}{parameters(value) if inspect.isroutine(value) else ''}"
    elif callable(thing):
        yield name + parameters(thing)
    elif isinstance(thing, int):
        yield f"{name} = {int(thing)}"
    else:
        yield name


def surface(module_name):
    module = importlib.import_module(module_name)
    names = sorted(module.__all__)
    return [line for name in names for line in describe(name, getattr(module, name))]


def pinned():
    sections = [section.splitlines() for section in PINNED.read_text().split("\n\n")]
    return {head.strip("[]"): lines for head, *lines in sections}


def test_every_public_module_is_pinned():
    assert sorted(public_modules()) == list(pinned())


@pytest.mark.parametrize("module", sorted(public_modules()))
def test_names_and_signatures_are_the_pinned_ones(module):
    assert surface(module) == pinned()[module]


if __name__ == "__main__":
    sections = ["\n".join([f"[{name}]", *surface(name)]) for name in sorted(public_modules())]
    PINNED.write_text("\n\n".join(sections) + "\n")
