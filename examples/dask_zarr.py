"""Pools a Zarr array four times larger than a cluster's memory, beside `dask.array.coarsen`.

    python examples/dask_zarr.py

It needs `distributed`, `zarr`, and 6 GiB in the folder for temporary files.
"""

import logging
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy
import zarr
from distributed import Client, LocalCluster

import poolkit

WORKERS = 2
SHAPE, CHUNKS = (4096, 512, 512), (64, 256, 256)
GIB = 1 << 30


def store(array, path):
    """The seconds that it takes. Nothing is compressed, so that a codec does not set the pace."""
    target = zarr.create_array(
        path,
        shape=array.shape,
        chunks=array.chunksize,
        dtype=array.dtype,
        compressors=None,
        overwrite=True,
    )
    start = time.perf_counter()
    array.store(target, lock=False)
    return time.perf_counter() - start


def compare(folder):
    source, ours, theirs = (folder / name for name in ("x.zarr", "ours.zarr", "theirs.zarr"))
    store(da.random.default_rng(0).random(SHAPE, "float32", chunks=CHUNKS), source)
    x = da.from_zarr(source)
    print("| Task | poolkit, s | `coarsen`, s | Speed-up |\n|---|--:|--:|--:|")
    our_time = store(poolkit.max_pool(x, (2, 2, 2)), ours)
    their_time = store(da.coarsen(numpy.max, x, {0: 2, 1: 2, 2: 2}), theirs)
    assert (da.from_zarr(ours) == da.from_zarr(theirs)).all().compute()
    print(f"| max 2/2 | {our_time:.1f} | {their_time:.1f} | {their_time / our_time:.1f} |")

    overlapping = poolkit.Pool("max", (3, 3, 3), stride=2, padding=1)
    seconds = store(overlapping(x), ours)
    # Two layers of chunks hold every kind of seam.
    depth = CHUNKS[0]
    assert (zarr.open(ours)[:depth] == overlapping(zarr.open(source)[: 2 * depth])).all()
    print(f"| max 3/2, padded, with halos | {seconds:.1f} | cannot | |")
    print(f"| no pooling: `x[::2, ::2, ::2]` | {store(x[::2, ::2, ::2], ours):.1f} | | |")


def main():
    size = 4 * int(numpy.prod(SHAPE))
    limit = size // 4 // WORKERS
    print(f"float32 {SHAPE}, {size / GIB:g} GiB; {WORKERS} workers of {limit / GIB:g} GiB each\n")
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=limit,
            local_directory=folder,
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        workers = set(client.nthreads())
        compare(Path(folder))
        assert set(client.nthreads()) == workers, "a worker ran out of memory and was replaced"


if __name__ == "__main__":
    main()
