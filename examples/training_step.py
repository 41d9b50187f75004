"""A whole training step before and after `poolkit.torch.convert`, eager and compiled.

    pip install torchvision
    for model in resnet50 googlenet sppf; do python examples/training_step.py $model & done; wait

Runs that share a lock file compile side by side and take turns on the GPU. Weights are random.
"""

import argparse
import contextlib
import copy
import fcntl
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import poolkit.torch


class SPPF(nn.Module):
    """YOLO's pyramid: three 5 x 5 maxima in a chain, between two pointwise convolutions."""

    def __init__(self, channels):
        super().__init__()
        self.narrow = self.pointwise(channels, channels // 2)
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)
        self.widen = self.pointwise(2 * channels, channels)

    @staticmethod
    def pointwise(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())

    def forward(self, x):
        levels = [self.narrow(x)]
        for _ in range(3):
            levels.append(self.pool(levels[-1]))
        return self.widen(torch.cat(levels, 1))


def classifier(name, **options):
    import torchvision

    return torchvision.models.get_model(name, **options), (3, 224, 224)


MODELS = {
    "resnet50": lambda: classifier("resnet50"),
    "googlenet": lambda: classifier("googlenet", aux_logits=False, init_weights=True),
    "sppf": lambda: (SPPF(512), (512, 20, 20)),
}


def trainer(model, x, compiled, autocast):
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    forward = torch.compile(model, fullgraph=True) if compiled else model

    def step():
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            loss = forward(x).float().square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def milliseconds(step, steps, device):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    synchronize()
    return (time.perf_counter() - start) / steps * 1e3


def peak_megabytes(step):
    """Above what is held between steps: the input, the weights and the optimiser's state."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - held) / 1e6


@contextlib.contextmanager
def locked(path, kind):
    with path.open("a") as file:
        fcntl.flock(file, kind)
        yield


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument(
        "--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"]
    )
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--layout", choices=["first", "last"], default="last", help="of channels")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="bfloat16",
        help="bfloat16 means autocast",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=10, help="in a round")
    parser.add_argument(
        "--lock", type=Path, default=Path(tempfile.gettempdir(), "poolkit-training-step.lock")
    )
    return parser.parse_args()


def main():
    options = parse()
    torch.manual_seed(0)
    form = torch.channels_last if options.layout == "last" else torch.contiguous_format
    model, shape = MODELS[options.model]()

    # Warming up uses the GPU too, so no run is timed until every other has finished doing so.
    with locked(options.lock, fcntl.LOCK_SH):
        model.to(options.device, memory_format=form)
        x = torch.randn(options.batch, *shape, device=options.device).to(memory_format=form)
        steps = {}
        for mode in options.modes:
            for name, swap in ("before", lambda model: model), ("after", poolkit.torch.convert):
                step = trainer(
                    swap(copy.deepcopy(model)), x, mode == "compiled", options.dtype == "bfloat16"
                )
                milliseconds(step, 3, options.device)
                steps[mode, name] = step

    with locked(options.lock, fcntl.LOCK_EX):
        rounds = [
            {key: milliseconds(step, options.steps, options.device) for key, step in steps.items()}
            for _ in range(options.rounds)
        ]
        report(options, steps, rounds)


def report(options, steps, rounds):
    on_gpu = options.device == "cuda"
    print(
        f"\n{torch.cuda.get_device_name() if on_gpu else 'CPU'}, PyTorch {torch.__version__}, "
        f"batch {options.batch}, {options.dtype}, channels {options.layout}, "
        f"median of {options.rounds} rounds of {options.steps} steps\n"
    )
    print("| Model | Mode | Before, ms | After, ms | Speed-up | Peak before, MB | Peak after, MB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for mode in options.modes:
        keys = (mode, "before"), (mode, "after")
        before, after = (statistics.median(times[key] for times in rounds) for key in keys)
        peaks = [f"{peak_megabytes(steps[key]):.0f}" if on_gpu else "" for key in keys]
        cells = (
            options.model,
            mode,
            f"{before:.2f}",
            f"{after:.2f}",
            f"{before / after:.2f}",
            *peaks,
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
