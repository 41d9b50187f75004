"""The reference, and the way from arguments to a problem, against PyTorch. No kernel runs."""

import random

import numpy
import pytest
from api.common import problem_of

from poolkit import Pool, _reference

torch = pytest.importorskip("torch")
F = torch.nn.functional


def draw(kind, seed):
    """A layer, PyTorch's function for it, and an input that both take."""
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 3])
    window, stride = ([rng.randint(1, 3) for _ in range(rank)] for _ in range(2))
    padding, ceil_mode = [rng.randint(0, size // 2) for size in window], rng.random() < 0.5
    bins = [rng.randint(1, 5) for _ in range(rank)]
    if kind == "max":
        options = {"dilation": [rng.randint(1, 2) for _ in range(rank)], "ceil_mode": ceil_mode}
        pool = Pool("max", window, stride, padding, **options)
        arguments = window, stride, padding, options["dilation"], ceil_mode, True
    elif kind == "avg":
        counts, divisor = rng.random() < 0.5, rng.choice([None, None, 3]) if rank > 1 else None
        options = {"ceil_mode": ceil_mode, "count_include_pad": counts, "divisor": divisor}
        pool = Pool("avg", window, stride, padding, **options)
        arguments = (window, stride, padding, ceil_mode, counts, divisor)[: 5 + (rank > 1)]
    elif kind == "lp":
        pool = Pool("lp", window, stride, p=rng.choice([1, 2, 3, 1.5]))
        arguments = pool.p, *((window, stride) if rank > 1 else (*window, *stride))
    else:
        pool = Pool(kind.removeprefix("adaptive_"), output_size=bins)
        arguments = (bins, True) if pool.kind == "max" else (bins,)
    shape = 2, 2, *[rng.randint(5, 8) for _ in range(rank)]
    # Few values, for ties; positive ones, since PyTorch's Lp takes no magnitudes.
    x = numpy.random.default_rng(seed).integers(1, 6, shape).astype("float64")
    return pool, lambda tensor: getattr(F, f"{kind}_pool{rank}d")(tensor, *arguments), x


@pytest.mark.parametrize("kind", ["max", "avg", "lp", "adaptive_max", "adaptive_avg"])
def test_values_indices_and_gradients_are_pytorchs(kind):
    for seed in range(40):
        pool, theirs, x = draw(kind, seed)
        problem, tensor = problem_of(pool, x), torch.tensor(x, requires_grad=True)
        y = theirs(tensor)
        if pool.kind == "max":
            y, indices = y
            numpy.testing.assert_array_equal(_reference.indices(problem, x), indices, repr(pool))
        dy = numpy.random.default_rng(seed).normal(size=y.shape)
        y.backward(torch.tensor(dy))
        for ours, expected in [
            (_reference.forward(problem, x), y.detach()),
            (_reference.backward(problem, x, dy), tensor.grad),
        ]:
            assert ours.shape == expected.shape, pool
            numpy.testing.assert_allclose(ours, expected, 1e-12, 1e-12, err_msg=repr(pool))
