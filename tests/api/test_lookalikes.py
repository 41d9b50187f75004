"""Objects that pass for arrays: proxies, mocks, and arrays with masks or units."""

import re
import weakref
from collections import deque
from unittest import mock

import numpy
import pytest
from api.common import equal

from poolkit import Pool, avg_pool, cudnn, max_pool, max_unpool

ROW = numpy.arange(8.0)
COUNTS, MISSING = numpy.array([1, 3, -99, 8]), numpy.array([False, False, True, False])


class Forwarder:
    """A proxy as wrapt and werkzeug make them."""

    def __init__(self, target):
        self._target = target

    @property
    def __class__(self):
        return type(self._target)

    def __getattr__(self, name):
        return getattr(self._target, name)


def mocked(array):
    return mock.Mock(spec=type(array), shape=array.shape, dtype=array.dtype)


PROXIES = [weakref.proxy, Forwarder]
IMPOSTORS = [*PROXIES, mocked]


@pytest.mark.parametrize("disguise", IMPOSTORS)
def test_an_out_that_only_claims_to_be_an_array_is_refused(disguise):
    y, dx = numpy.zeros(4), numpy.zeros(8)
    backward = Pool("max", 2).vjp(ROW)[1]
    message = r"out is a \w+ that only claims to be a ndarray, but must be a NumPy array"
    max_pool(ROW, 2, out=numpy.zeros(4))  # a cached plan must not skip the checks
    with pytest.raises(TypeError, match=message):
        max_pool(ROW, 2, out=disguise(y))
    with pytest.raises(TypeError, match=message):
        backward(numpy.ones(4), out=disguise(dx))
    assert not y.any() and not dx.any()


@pytest.mark.parametrize("disguise", IMPOSTORS)
def test_cudnn_refuses_such_an_output_too(disguise):
    x, y = numpy.ones((1, 1, 2, 2)), numpy.zeros((1, 1, 1, 1))
    pooling = cudnn.PoolingDescriptor("max", "propagate", (2, 2), 0, 2)
    with cudnn.Handle("cpu") as handle, pytest.raises(cudnn.CudnnError, match="only claims"):
        pooling.forward(handle, x, disguise(y))
    assert not y.any()


@pytest.mark.parametrize(
    "lie", [{"shape": (4,)}, {"strides": (2**40,)}, {"dtype": numpy.dtype("float64")}]
)
def test_an_out_that_misreports_its_memory_is_refused(lie):
    out = numpy.zeros(1, "int8").view(type("Liar", (numpy.ndarray,), lie))
    with pytest.raises(TypeError, match=f"out is a Liar that gives its {next(iter(lie))} as"):
        max_pool(ROW, 2, out=out)


def test_an_honest_subclass_is_written(tmp_path):
    out = numpy.memmap(tmp_path / "y", "float64", "w+", shape=4)
    assert max_pool(ROW, 2, out=out) is out and out.tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize("disguise", PROXIES)
def test_a_proxy_of_a_numpy_array_is_read(disguise):
    equal(max_pool(disguise(ROW), 2), ROW[1::2])


def test_a_mock_is_not_read():
    with pytest.raises(ValueError, match="x is a Mock, which NumPy cannot read as an array"):
        max_pool(mocked(ROW), 2)


@pytest.mark.parametrize("disguise", IMPOSTORS)
@pytest.mark.parametrize("framework", ["torch", "jax.numpy", "dask.array"])
def test_what_only_claims_to_be_a_frameworks_array_is_refused(framework, disguise):
    module = pytest.importorskip(framework)
    x, out = module.ones(8), module.zeros(4)
    with pytest.raises(TypeError, match=r"x is a \w+ that only claims to be a \w+: pass the array"):
        max_pool(disguise(x), 2)
    with pytest.raises(TypeError, match="out is"):
        max_pool(x, 2, out=disguise(out))
    assert not out.any()
    # One class of proxy stands for arrays of every kind.
    equal(max_pool(Forwarder(ROW), 2), ROW[1::2])


def test_an_fx_proxy_is_named_with_remedies_that_work():
    torch = pytest.importorskip("torch")
    from poolkit.torch import nn

    with pytest.raises(TypeError, match=r"x is a torch.fx Proxy.*poolkit.torch.nn.*torch.fx.wrap"):
        torch.fx.symbolic_trace(lambda x: max_pool(x, (2,)))
    script = {"torch": torch, "max_pool": max_pool, "__name__": "script"}
    exec("torch.fx.wrap('max_pool')\ndef forward(x): return max_pool(x, (2,))", script)
    for model in (script["forward"], torch.nn.Sequential(nn.MaxPool1d(2))):
        assert torch.fx.symbolic_trace(model)(torch.arange(4.0)[None]).tolist() == [[1, 3]]


def astropy(module):
    return pytest.importorskip(f"astropy.{module}")


MASKED = {
    "a NumPy masked array": lambda: numpy.ma.array(COUNTS, mask=MISSING),
    "an astropy Masked array": lambda: astropy("utils.masked").Masked(COUNTS, MISSING),
    "an astropy CCDData": lambda: astropy("nddata").CCDData(COUNTS, unit="adu", mask=MISSING),
}


@pytest.mark.parametrize("called", [name for name in MASKED if "astropy" in name])
def test_a_mask_is_refused_with_a_recipe_that_works_on_integers(called):
    x = MASKED[called]()
    with pytest.raises(TypeError, match=f"^x is {called}, whose mask would be lost") as refusal:
        avg_pool(x, 2)
    recipe = re.search("such as (.*) where", str(refusal.value))[1]
    assert avg_pool(eval(recipe), 2, nan="skip").tolist() == [2, 8]


@pytest.mark.parametrize("called", MASKED)
@pytest.mark.parametrize(
    "nest",
    [lambda x: [x, x], lambda x: (COUNTS, x), lambda x: [[[0] * 4], [x]], lambda x: deque([x])],
)
def test_masked_rows_are_refused(called, nest):
    with pytest.raises(TypeError, match=f"an entry of x is {called}, whose mask would be lost"):
        max_pool(nest(MASKED[called]()), (2,))


def test_masks_are_refused_in_every_other_place():
    masked = MASKED["an astropy Masked array"]()
    with pytest.raises(TypeError, match="an entry of x is an astropy Masked"):
        max_pool([0, 0, *masked], 2)
    with pytest.raises(TypeError, match="x is an astropy Masked"):
        max_pool(masked * astropy("units").m, 2)
    with pytest.raises(TypeError, match="out is an astropy Masked"):
        max_pool(numpy.arange(8), 2, out=masked)
    with pytest.raises(TypeError, match="dy is an astropy Masked"):
        Pool("max", 2).vjp(ROW)[1](masked.astype(float))
    with pytest.raises(TypeError, match="indices is an astropy Masked"):
        max_unpool(ROW[:4], masked, 9)
    assert masked.unmasked.tolist() == [1, 3, -99, 8]


def test_a_files_variable_is_refused_only_if_it_has_missing_values():
    class Variable:
        def __init__(self, mask):
            self._mask = mask

        def __array__(self, dtype=None, copy=None):
            return numpy.ma.array(COUNTS, mask=self._mask)

    assert max_pool(Variable(False), 2).tolist() == [3, 8]
    with pytest.raises(TypeError, match="what x converts to is a NumPy masked array"):
        max_pool(Variable(MISSING), 2)


def test_numpys_masked_constant_in_a_list_is_nan():
    with pytest.warns(UserWarning, match="masked element to nan"):
        assert avg_pool([1.0, numpy.ma.masked], 2, nan="skip").tolist() == [1]


def test_an_input_with_a_unit_gives_bare_numbers():
    for x in (ROW * astropy("units").km, astropy("nddata").CCDData(ROW, unit="km")):
        y = max_pool(x, 2)
        assert type(y) is numpy.ndarray and y.tolist() == [1, 3, 5, 7]


def test_an_out_with_a_unit_is_refused():
    units = astropy("units")
    for out in (numpy.zeros(4) * units.m, astropy("table").Column(numpy.zeros(4), unit="m")):
        with pytest.raises(TypeError, match=f"out is a {type(out).__name__} in 'm', but must be"):
            max_pool(ROW * units.km, 2, out=out)
        assert not numpy.asarray(out).any()
