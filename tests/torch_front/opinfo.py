"""Runs PyTorch's own samples and error cases, and prints how many ran as JSON.

    python opinfo.py DEVICE WAYS PART/PARTS FAMILY...

WAYS are "functional" for poolkit's functions, "enable" for PyTorch's under `enable`, or both with a
comma. Each of the PARTS takes some of the layers, so that no two compile the same kernel.
Importing them freezes `torch.backends` for good, so this has a process to itself.
"""

import json
import re
import sys
import zlib
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from watch import kernels_run_by

from poolkit.torch import enabled, functional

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


def check_backward_sample(op, sample):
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


def check_functional(op, name, sample, number):
    if name == BACKWARD:
        check_backward_sample(op, sample)
    else:
        check_sample(op, getattr(functional, name), sample, number)


def check_enabled(op, name, sample):
    """Give whether poolkit's kernels ran."""

    def call():
        if name == BACKWARD:
            return op.op(sample.input, **sample.kwargs)
        return with_gradient(op.op, sample)

    expected = call()
    # Unpooling is taken only then. Where indices repeat, the samples' values do too.
    torch.use_deterministic_algorithms("unpool" in name)
    with enabled():
        actual, runs = kernels_run_by(call)
    torch.use_deterministic_algorithms(False)
    near = 0 if "max" in name else 1e-5
    torch.testing.assert_close(actual, expected, rtol=near, atol=near, check_stride=True)
    return runs > 0


def check_error_enabled(op, case):
    sample = case.sample_input
    try:
        with enabled():
            op.op(sample.input, *sample.args, **sample.kwargs)
    except case.error_type as error:
        assert re.search(case.error_regex, str(error)), error
    else:
        raise AssertionError(f"{op.name} took {sample}")


def part_of(sample, parts):
    options = {key: value for key, value in sample.kwargs.items() if key != "return_indices"}
    return zlib.crc32(repr(options or sample.args).encode()) % parts


def main(device, ways, share, *families):
    torch.set_num_threads(1)
    part, parts = map(int, share.split("/"))
    counts = Counter()
    for op in op_db:
        name = op.name.removeprefix("nn.functional.")
        if not name.startswith(families):
            continue
        for sample in op.sample_inputs(device, torch.float32):
            if part_of(sample, parts) != part:
                continue
            try:
                if "functional" in ways:
                    check_functional(op, name, sample, counts[name])
                if "enable" in ways:
                    counts["taken"] += check_enabled(op, name, sample)
            except Exception as error:
                error.add_note(f"{name} of {sample}")
                raise
            counts[name] += 1
        for case in op.error_inputs(device) if op.error_inputs_func and not part else ():
            if "functional" in ways:
                check_error(getattr(functional, name), case)
            if "enable" in ways:
                check_error_enabled(op, case)
            counts["errors"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
