"""Builds the pyramids of a volume and of its labels in a Zarr group, with Dask.

    python examples/zarr_pyramid.py pyramid.zarr

Each level halves the one before. The image takes the median of each block, which ignores hot
pixels. The labels take the mode, since any value between two labels would name another object.
"""

import argparse

import dask.array as da
import numpy
import zarr

import poolkit

SHAPE, CHUNKS = (256, 512, 512), (64, 128, 128)
LEVELS = 4

# With `ceil_mode`, the last element of an odd axis gets a smaller block of its own.
HALVE_IMAGE = poolkit.Pool("median", (2, 2, 2), ceil_mode=True, dtype="uint16")
HALVE_LABELS = poolkit.Pool("mode", (2, 2, 2), ceil_mode=True)


def specimen():
    """A noisy image of boxes, and the number of the box that each voxel is in."""
    z, y, x = da.indices(SHAPE, numpy.uint32, chunks=CHUNKS)
    labels = z // 13 * 10_000 + y // 23 * 100 + x // 19
    noise = da.random.default_rng(0).integers(0, 200, SHAPE, chunks=CHUNKS)
    return (labels % 7 * 1000 + noise).astype("uint16"), labels


def write_pyramid(group, array, halve):
    for level in range(LEVELS):
        stored = group.create_array(str(level), shape=array.shape, chunks=CHUNKS, dtype=array.dtype)
        # Tasks write whole chunks, so they need no lock.
        array.rechunk(CHUNKS).store(stored, lock=False)
        print(f"{stored.path}: {stored.dtype} {stored.shape}")
        # Reading a level back keeps the next from computing it again.
        array = halve(da.from_zarr(stored))


def build(path):
    root, (image, labels) = zarr.open_group(path, mode="a"), specimen()
    write_pyramid(root.create_group("image"), image, HALVE_IMAGE)
    write_pyramid(root.create_group("labels"), labels, HALVE_LABELS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="the folder of the new Zarr group")
    build(parser.parse_args().path)
