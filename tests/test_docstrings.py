"""Each public function and class has an example that runs, and each public method a docstring."""

import doctest
import functools
import importlib
import inspect

import pytest
from test_public_names import members, public_modules

import poolkit

MODULES = sorted(public_modules())

# No flat function is of use without several others, so they share their module's example.
SHARE_AN_EXAMPLE = "poolkit.cudnn.api"


def callables(module_name):
    module = importlib.import_module(module_name)
    things = {name: getattr(module, name) for name in module.__all__}
    return {name: thing for name, thing in things.items() if callable(thing)}


def attributes(cls):
    """Its public methods and properties."""
    found = {name: getattr(cls, name) for name in members(cls) if not name.startswith("_")}
    kinds = inspect.isroutine, inspect.isdatadescriptor
    return {name: each for name, each in found.items() if any(kind(each) for kind in kinds)}


@functools.cache
def doctests(module_name):
    """The docstrings with an example that pytest's `--doctest-modules` finds in a module."""
    found = doctest.DocTestFinder().find(importlib.import_module(module_name))
    return {test.docstring for test in found if test.examples}


@pytest.mark.parametrize("module", [name for name in MODULES if name != SHARE_AN_EXAMPLE])
def test_each_function_and_class_has_a_doctest(module):
    things = callables(module).items()
    assert [name for name, thing in things if thing.__doc__ not in doctests(thing.__module__)] == []


def test_the_flat_functions_have_docstrings_and_share_a_doctest():
    assert [name for name, thing in callables(SHARE_AN_EXAMPLE).items() if not thing.__doc__] == []
    assert importlib.import_module(SHARE_AN_EXAMPLE).__doc__ in doctests(SHARE_AN_EXAMPLE)


@pytest.mark.parametrize("module", [name for name in MODULES if name != "poolkit.torch.nn"])
def test_each_method_has_a_docstring(module):
    """But for `forward` in `poolkit.torch.nn`, which users do not call by name."""
    bare = [
        f"{cls.__name__}.{name}"
        for cls in filter(inspect.isclass, callables(module).values())
        for name, attribute in attributes(cls).items()
        if not inspect.getdoc(attribute)
    ]
    assert bare == []


def test_the_examples_of_pools_methods():
    """`--doctest-modules` passes over these, since the class names another module than they do."""
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(poolkit.Pool, module=False, globs={}):
        runner.run(test)
    assert runner.failures == 0 and runner.tries >= 10
