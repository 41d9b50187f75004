"""The PTX that each generation of GPU gets."""

from poolkit._ir.target import Target

OLDEST = 75

# A driver rejects PTX newer than itself, and later GPUs run these. LLVM gives each its oldest PTX,
# but Hopper's pairs of integers need version 8.0, which every driver for CUDA 12 reads.
GENERATIONS = (90, 80, OLDEST)


def target_for(capability: int) -> Target:
    """The target for a compute capability written as in "sm_86"."""
    if capability < OLDEST:
        raise RuntimeError(
            f"this GPU has compute capability {capability / 10}, but poolkit needs {OLDEST / 10} "
            "or later: move the arrays to the CPU or to a newer GPU"
        )
    generation = next(number for number in GENERATIONS if number <= capability)
    recent = generation >= 80
    return Target(
        f"sm_{generation}",
        "nvptx64-nvidia-cuda",
        f"sm_{generation}",
        "+ptx80" if generation >= 90 else "",
        vector_bytes=16,
        nan_extremes=recent,
        half_extremes=recent,
        pair_extremes=generation >= 90,
        native_halves=("float16", "bfloat16") if recent else ("float16",),
        is_gpu=True,
    )
