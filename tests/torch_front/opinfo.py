"""Runs PyTorch's own samples and error cases, and prints how many ran as JSON.

    python opinfo.py DEVICE FAMILY...

Importing them freezes `torch.backends` for good, so this has a process to itself.
"""

import json
import sys
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db

from poolkit.torch import functional

BACKWARD = "max_pool2d_with_indices_backward"


def with_gradient(function, sample):
    x = sample.input.detach().requires_grad_()
    outputs = function(x, *sample.args, **sample.kwargs)
    y = outputs[0] if isinstance(outputs, tuple) else outputs
    # Whole numbers, so that a max's gradient is exact in any order of addition.
    dy = (torch.arange(y.numel(), device=y.device) % 7 + 1).to(y.dtype).view(y.shape)
    return outputs, torch.autograd.grad(y, x, dy)[0]


def check_sample(op, ours, sample, number):
    exact = {"rtol": 0, "atol": 0} if "max" in op.name else {"rtol": 1e-5, "atol": 1e-5}
    expected = with_gradient(op.op, sample)
    torch.testing.assert_close(with_gradient(ours, sample), expected, **exact)
    if "max_pool" in op.name and "adaptive" not in op.name and number % 5:
        return  # thousands of these, and a call without gradients compiles one more kernel
    inferred = ours(sample.input, *sample.args, **sample.kwargs)
    torch.testing.assert_close(inferred, expected[0], **exact)
    for tensors in (
        [(inferred, expected[0])]
        if torch.is_tensor(inferred)
        else zip(inferred, expected[0], strict=True)
    ):
        for form in torch.contiguous_format, torch.channels_last:
            assert len({tensor.is_contiguous(memory_format=form) for tensor in tensors}) == 1


def check_backward_sample(op, _, sample, number):
    x = sample.input.detach().requires_grad_()
    y = functional.max_pool2d(x, **sample.kwargs | {"return_indices": False})
    (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert torch.equal(dx, op.op(sample.input, **sample.kwargs))


def check_error(ours, case):
    sample = case.sample_input
    try:
        ours(sample.input, *sample.args, **sample.kwargs)
    except case.error_type as error:
        assert str(error).startswith(ours.__name__), error
    else:
        raise AssertionError(f"{ours.__name__} took {sample}")


def main(device, *families):
    torch.set_num_threads(1)
    counts = Counter()
    for op in op_db:
        name = op.name.removeprefix("nn.functional.")
        if not name.startswith(families):
            continue
        ours = None if name == BACKWARD else getattr(functional, name)
        for sample in op.sample_inputs(device, torch.float32):
            try:
                (check_sample if ours else check_backward_sample)(op, ours, sample, counts[name])
            except Exception as error:
                error.add_note(f"{name} of {sample}")
                raise
            counts[name] += 1
        for case in op.error_inputs(device) if op.error_inputs_func else ():
            check_error(ours, case)
            counts["errors"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
