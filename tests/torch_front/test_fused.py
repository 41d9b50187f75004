"""A scale, a shift and an activation on tensors that PyTorch differentiates, traces or batches."""

import io

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import poolkit
import poolkit.torch
from poolkit._problem.prologue import ACTIVATIONS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs(device="cpu", size=9):
    shapes = (2, 4, size, 8), (4, 1, 1), (1, 4, 1, 1)
    return [
        torch.randn(shape, dtype=torch.float64, device=device).requires_grad_() for shape in shapes
    ]


def fused(x, scale, shift, activation="relu"):
    return poolkit.max_pool(x, (3, 3), 2, 1, scale=scale, shift=shift, activation=activation)


def apart(x, scale, shift, activation="relu"):
    return functional.max_pool2d(getattr(functional, activation)(x * scale + shift), 3, 2, 1)


def with_gradients(function, *tensors, **options):
    y = function(*tensors, **options)
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    return y, *torch.autograd.grad(y.square().sum(), wanted)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("device", DEVICES)
def test_each_activation_is_pytorchs(device, activation):
    x, scale, shift = inputs(device)
    tensors = x, (4 * scale).detach().requires_grad_(), shift
    both = [with_gradients(f, *tensors, activation=activation) for f in (fused, apart)]
    assert_close(*both)


def test_only_an_operand_requires_a_gradient():
    x, scale, shift = inputs()
    tensors = x.detach(), scale.detach(), shift
    assert_close(with_gradients(fused, *tensors), with_gradients(apart, *tensors))


def test_a_frozen_scale_and_a_relu_keep_only_the_winners():
    x, scale, shift = inputs()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = fused(x, scale.detach(), shift.detach())
    assert [(t.shape, t.dtype) for t in saved if t.numel() > 4] == [(y.shape, torch.uint8)]


def test_vjp_with_indices_numbers_and_an_empty_batch():
    pool = poolkit.Pool("max", (3, 3), 2, 1, activation="relu", return_indices=True)
    x, scale, _ = inputs()
    (y, indices), backward = pool.vjp(x, scale=scale.detach(), shift=0.25)
    shift = torch.tensor(0.25, dtype=x.dtype, requires_grad=True)
    assert_close((y, *backward(2 * y.detach())), with_gradients(apart, x, scale, shift))
    expected = functional.max_pool2d((x * scale + 0.25).relu(), 3, 2, 1, return_indices=True)
    assert_close(pool(x, scale=scale, shift=0.25), expected)
    assert_close(indices, expected[1])
    assert not with_gradients(fused, x[:0], scale, shift)[2].any()


def test_func_transforms():
    x, scale, shift = (tensor.detach() for tensor in inputs())

    def per_sample(function):
        gradient = torch.func.grad(lambda *each: function(*each).square().sum(), (0, 1, 2))
        return torch.func.vmap(gradient, (0, None, None))(x[:, None], scale, shift)

    assert_close(per_sample(fused), per_sample(apart))


def test_other_derivatives_are_refused():
    x, scale, shift = inputs()
    for gradient in torch.autograd.grad(
        fused(x, scale, shift).square().sum(), [x, scale], create_graph=True
    ):
        with pytest.raises(NotImplementedError, match="first derivatives in reverse mode only"):
            gradient.sum().backward(retain_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives in reverse mode only"):
        torch.func.jvp(lambda scale: fused(x, scale, shift), (scale,), (scale,))


def test_operands_of_another_kind_or_device_are_refused():
    x, scale, shift = inputs()
    with pytest.raises(TypeError, match=r"scale is a numpy\.ndarray, but must be a PyTorch tensor"):
        fused(x, scale.detach().numpy(), shift)
    with pytest.raises(ValueError, match="shift is on meta, but must be on cpu"):
        fused(x, scale, shift.to("meta"))
    with pytest.raises(ValueError, match=r"scale has shape .* must broadcast"):
        fused(x, scale[:3], shift)


def test_compiling_with_dynamic_shapes(compiler):
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    for size, stance in (9, "default"), (13, "fail_on_recompile"):
        tensors = inputs(size=size)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, *tensors), with_gradients(apart, *tensors))


def test_an_exported_program_trains():
    class Layer(torch.nn.Module):
        def forward(self, x, scale, shift):
            return fused(x, scale, shift)

    tensors, stored = inputs(), io.BytesIO()
    with torch.no_grad():
        program = torch.export.export(Layer(), tuple(tensors))
    assert "poolkit.fused_pool" in str(program.graph)
    torch.export.save(program, stored)
    loaded = torch.export.load(stored).module()
    assert_close(with_gradients(loaded, *tensors), with_gradients(apart, *tensors))


def test_the_schemas_that_an_export_stores():
    layer = (
        "int[] axes, int[]? dim_order, str kind, int[] window, int[] stride, int[] padding, "
        "int[] dilation, str rounding, SymInt[] output_size, bool skip_nan, bool return_indices, "
        "bool count_include_pad, float? divisor, float p, ScalarType? dtype, bool truncate, "
        "str options"
    )
    assert str(torch.ops.poolkit.fused_pool.default._schema) == (
        "poolkit::fused_pool(Tensor x, Tensor? scale, Tensor? shift, Tensor? mean, "
        f"Tensor? variance, Tensor? where, {layer}, str activation, float? eps) -> Tensor[]"
    )
    assert str(torch.ops.poolkit.pyramid.default._schema) == (
        f"poolkit::pyramid(Tensor x, {layer}, int levels, int dim) -> Tensor[]"
    )
