"""Borders, masks and variances under PyTorch's autograd, transforms, compiler and exporter."""

import io
import math

import pytest

import poolkit

torch = pytest.importorskip("torch")


class Model(torch.nn.Module):
    def forward(self, x, where):
        x = poolkit.max_pool(x, 3, 1, 1, axes=1, border="constant", cval=-0.25)
        x = x + poolkit.std_pool(x, 3, 1, "causal", axes=2, border="wrap", ddof=1, empty=math.nan)
        return poolkit.adaptive_avg_pool(x, 1, axes=1, where=where, empty=0)


def plain(x, where):
    x = torch.nn.functional.pad(x, (0, 0, 1, 1), value=-0.25).unfold(1, 3, 1).max(-1).values
    x = x + torch.cat([x[..., -2:], x], 2).unfold(2, 3, 1).std(-1)
    return (x * where).sum(1, keepdim=True) / where.sum(1, keepdim=True).clamp(min=1)


def inputs(tokens=5):
    x = torch.rand(3, tokens, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    where = torch.arange(tokens) < torch.tensor([[tokens], [2], [0]])
    return x.requires_grad_(), where[..., None]


def check(model, x, where):
    y, expected = model(x, where), plain(x, where)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*[torch.autograd.grad(each.sum(), x) for each in (y, expected)])


def test_eager():
    check(Model(), *inputs())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    torch._dynamo.reset()
    check(torch.compile(Model(), backend="aot_eager", fullgraph=True, dynamic=dynamic), *inputs())


def test_exported_and_stored():
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), inputs()), file)
    check(torch.export.load(file).module(), *inputs())


def test_vmap():
    x, where = inputs()
    batched = torch.vmap(Model(), (0, None))(torch.stack([x, 2 * x]), where)
    torch.testing.assert_close(batched, torch.stack([plain(x, where), plain(2 * x, where)]))


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_constants_have_no_tangent(kind):
    pool = poolkit.Pool(kind, 3, 1, 2, axes=1, border="constant", cval=0.5)
    short = poolkit.Pool(kind, 3, 1, "causal", axes=1, min_count=2, empty=3)
    x = inputs()[0][:1, :, :2]
    assert torch.autograd.gradcheck(lambda x: short(pool(x)), x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: short(pool(x)) ** 2, x)


@pytest.mark.parametrize("options", [{"kind": "var"}, {"kind": "lp", "border": "constant"}])
def test_a_missing_forward_derivative_is_refused(options):
    x = inputs()[0]
    with pytest.raises(NotImplementedError, match="no forward derivative"):
        torch.func.jvp(poolkit.Pool(**options, window=2, axes=1), (x,), (x,))
