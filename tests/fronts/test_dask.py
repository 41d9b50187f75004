"""Dask arrays against the same arrays in memory."""

import itertools
import pickle
import random

import numpy
import pytest
from support import cases
from support.checks import assert_same

import poolkit
from poolkit import Pool, _engine, _reference
from poolkit._blocks.block import Block
from poolkit._blocks.stretches import pooled_stretches
from poolkit._problem.axis import Bins, padded_windows
from poolkit._problem.dtypes import FLOAT32, FLOAT64, as_dtype
from poolkit._problem.problem import Problem, Reduction

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


def random_chunks(rng, size, most):
    """Uneven, and now and then empty."""
    cuts = sorted(rng.choices(range(size + 1), k=rng.randrange(most)))
    return tuple(end - start for start, end in itertools.pairwise([0, *cuts, size]))


def random_axis(rng, size):
    if rng.random() < 0.2:
        return Bins(size, rng.randint(1, size + 4))
    steps, sides = [rng.randint(1, n) for n in (7, 6, 3)], rng.choices([0, 0, 1, 2, 3, 12], k=2)
    axis = padded_windows(size, *steps, *sides, rng.choice(["floor", "ceil_drop"]))
    return axis if axis.out > 0 else random_axis(rng, size)


def test_stretches_have_the_windows_of_the_whole_axis():
    """Judged by the reference alone, which can afford many more cases than the compiler."""

    def pooled(axis, x, divisor):
        mean = Reduction("avg", divisor=divisor)
        return _reference.forward(Problem(x.shape, (0,), (axis,), mean, FLOAT64, FLOAT64), x)

    for seed in range(600):
        rng = random.Random(seed)
        x = 2.0 ** numpy.arange(rng.randint(1, 30))
        axis, chunks = random_axis(rng, len(x)), random_chunks(rng, len(x), 12)
        held, results = numpy.split(x, numpy.cumsum(chunks)), []
        divisor = rng.choice(["real", "padded"])
        for start, part, pieces in pooled_stretches(axis, chunks):
            joined = numpy.full(part.size, numpy.nan)
            for piece in pieces:
                joined[piece.place] = held[piece.chunk][piece.taken]
            assert joined[0] == x[start] and part.out > 0
            results.append(pooled(part, joined, divisor))
        expected = pooled(axis, x, divisor)
        numpy.testing.assert_array_equal(numpy.concatenate(results), expected, f"{axis} {chunks}")


@pytest.mark.parametrize(
    ("pool", "shape", "dtype"),
    [
        (Pool("max", (3, 3), 2, 1, return_indices=True), (2, 17, 19), "float32"),
        (Pool("min", 9, 1, "same", axes=0), (30, 3), "uint8"),
        (Pool("max", 2, 3, [(9, 12)], dilation=2, return_indices=True), (11,), "int16"),
        (Pool("avg", (4, 3), 3, 1, ceil_mode=True, count_include_pad=True), (14, 12), "float64"),
        (Pool("avg", 3, 2, "same_lower", axes=(2, 0), nan="skip"), (9, 2, 10), "float16"),
        (Pool("sum", (2, 2, 2), (1, 2, 5)), (5, 8, 13), "int8"),
        (Pool("lp", 5, 2, 2, p=3), (23,), "float32"),
        (Pool("max", output_size=(8, None), return_indices=True), (20, 6), "float32"),
        (Pool("avg", output_size=(1, 7)), (2, 9, 10), "uint16"),
        (Pool("max", (2, 2)), (0, 4, 4), "float32"),
    ],
    ids=str,
)
def test_equals_the_result_in_memory(pool, shape, dtype):
    rng = random.Random(1)
    x = cases.values(0, shape, as_dtype(dtype, "dtype"), special=pool.nan == "skip")
    chunks = tuple(
        random_chunks(rng, n, 3) if n < 4 else (n // 3, 1, 0, n - n // 3 - 1) for n in shape
    )
    assert_lazy_equals(pool, x, chunks)


def assert_lazy_equals(pool, x, chunks, **operands):
    lazy, expected = pool(da.from_array(x, chunks), **operands), pool(x, **operands)
    if not pool.return_indices:
        lazy, expected = [lazy], [expected]
    for each, wanted in zip(lazy, expected, strict=True):
        assert (each.shape, each.dtype) == (wanted.shape, wanted.dtype)
        assert_same(each.compute(scheduler="sync"), wanted, exact=pool.kind in ("max", "min"))


@pytest.fixture
def never_gathers(monkeypatch):
    monkeypatch.delattr(Block, "gathered")
    with dask.config.set({"array.chunk-size": 1}):
        yield


@pytest.mark.parametrize(
    ("pool", "dtype"),
    [
        (Pool("max", output_size=(1, 1), return_indices=True), "float32"),
        (Pool("min", output_size=(3, 2), return_indices=True, nan="skip"), "float64"),
        (Pool("max", output_size=(1, 10), return_indices=True), "bool"),
        (Pool("min", output_size=(2, None), nan="skip"), "bfloat16"),
        (Pool("avg", output_size=(2, 3), nan="skip"), "float16"),
        (Pool("avg", output_size=(3, 1), nan="skip", divisor=3), "float32"),
        (Pool("avg", output_size=(3, 10), dtype="uint8"), "uint8"),
        (Pool("avg", (8, 2), (9, 6)), "int16"),
        (Pool("sum", output_size=(1, 3), dtype="int8"), "int64"),
        (Pool("sum", output_size=(1, 3), dtype="int8"), "float32"),
        (Pool("lp", output_size=(2, 1), p=3, nan="skip"), "float32"),
        (Pool("lp", output_size=(2, 1), p=numpy.inf), "float16"),
    ],
    ids=str,
)
def test_partial_results_merge_into_the_result_in_memory(pool, dtype, never_gathers):
    x = cases.values(0, (5, 17, 20), as_dtype(dtype, "dtype"))
    if as_dtype(dtype, "dtype").is_float:
        x[1], x[2, :, :12], x[3] = -numpy.inf, numpy.nan, 0
        x[3, 9, 2] = x[3, 8, 19] = numpy.inf  # a tie whose first is in the later chunk
        x[4, 9, 2] = x[4, 8, 19] = numpy.nan
    assert_lazy_equals(pool, x, ((5,), (7, 0, 7, 3), (3, 2, 3, 3, 3, 3, 3)))


def test_partial_results_come_after_the_prologue(never_gathers):
    x, scale = cases.values(0, (4, 20), FLOAT32), numpy.array([[-1.0], [2], [0], [numpy.nan]])
    pool = Pool("max", output_size=3, axes=1, activation="relu", return_indices=True)
    assert_lazy_equals(pool, x, (2, 5), scale=scale, shift=0.5)


@pytest.mark.parametrize(
    ("pool", "dtype", "mask"),
    [
        (Pool("max", output_size=(1, 2), return_indices=True), "int8", (4, 1, 20)),
        (Pool("min", output_size=(2, 1), nan="skip", return_indices=True), "float32", (4, 9, 20)),
        (
            Pool("max", output_size=(1, 3), min_count=64, empty=7, return_indices=True),
            "uint8",
            None,
        ),
        (Pool("avg", output_size=(2, 3), nan="skip", activation="relu"), "float32", (4, 9, 20)),
        (Pool("sum", output_size=(2, 3), min_count=15), "float32", (4, 9, 20)),
        (Pool("lp", output_size=(2, 3), empty=-1), "float32", (4, 1, 1)),
        (Pool("var", output_size=(2, 10), ddof=4, nan="skip"), "float64", (4, 9, 20)),
        (Pool("std", output_size=(1, 3)), "float32", None),
    ],
    ids=str,
)
def test_partial_results_of_masks_and_variances(pool, dtype, mask, never_gathers):
    x = cases.values(0, (4, 9, 20), as_dtype(dtype, "dtype"))
    where = mask and numpy.random.default_rng(0).random(mask) < 0.5
    if mask:
        where[0], where[1, :, :10] = False, False
    if pool.nan == "skip":
        x[2, :, 5:] = numpy.nan
    if dtype == "int8":
        x[1] = -128  # ties with what an empty part gives
    assert_lazy_equals(pool, x, (4, (4, 5), 5), where=where)


@pytest.mark.parametrize(
    ("dtype", "offset"),
    [("float32", 1e7), ("float64", 1e15 / 3), ("int32", 2**31 - 9), ("int64", 2**63 - 9)],
)
def test_a_merged_variance_loses_nothing_to_an_offset(dtype, offset, never_gathers):
    steps = numpy.random.default_rng(0).integers(0, 9, (2, 70)) * [[0], [1]]
    x = steps.astype(dtype) + numpy.array(offset, dtype)
    y = Pool("var", output_size=1, axes=1)(da.from_array(x, (2, 11))).compute(scheduler="sync")
    numpy.testing.assert_allclose(y, steps.var(axis=1, keepdims=True), rtol=1e-6, atol=0)


def test_stretches_hold_their_part_of_a_border():
    modes = {"nearest": "edge", "reflect": "symmetric", "mirror": "reflect", "wrap": "wrap"}
    for seed in range(400):
        rng = random.Random(seed)
        x, mode = numpy.arange(rng.choice([1, 2, 3, 7, 20])), rng.choice(list(modes))
        axis, chunks = random_axis(rng, len(x)), random_chunks(rng, len(x), 6)
        axis = axis.regular or padded_windows(len(x), 1, 1, 1, 9, 9)
        held = numpy.split(x, numpy.cumsum(chunks))
        padded = numpy.pad(x, (axis.before, axis.after), modes[mode])
        for start, part, pieces in pooled_stretches(axis, chunks, mode):
            joined = numpy.full(part.size, -1)
            for piece in pieces:
                joined[piece.place] = held[piece.chunk][piece.taken]
            assert joined.tolist() == padded[start + axis.before :][: part.size].tolist()


@pytest.mark.parametrize(
    "pool",
    [
        Pool("max", (3, 5), 1, "same", border=(None, "wrap"), return_indices=True),
        Pool("min", (2, 4), 2, (1, 13), border=("nearest", "mirror"), return_indices=True),
        Pool("avg", (3, 3), 2, 2, ceil_mode=True, border=("reflect", "constant"), cval=5),
        Pool("max", 2, 3, [(7, 9)], axes=1, border="constant", cval=1, return_indices=True),
        Pool("std", 4, 1, "causal", axes=1, min_count=3, ddof=1),
    ],
    ids=str,
)
def test_borders_and_masks_cross_chunks(pool):
    x, chunks = cases.values(0, (6, 12), FLOAT32), (3, (4, 0, 1, 7))
    where = numpy.random.default_rng(0).random(x.shape) < 0.7
    assert_lazy_equals(pool, x, chunks, where=where if pool.kind != "min" else None)


def test_a_mask_may_be_lazy_with_chunks_of_its_own():
    x, pool = numpy.arange(24.0).reshape(2, 12), Pool("sum", 3, 1, 1, axes=1, border="wrap")
    lazy = pool(da.from_array(x, (1, 4)), where=da.arange(12, chunks=5) % 3 > 0)
    assert_same(lazy.compute(scheduler="sync"), pool(x, where=numpy.arange(12) % 3 > 0))


def test_a_mean_of_large_integers_stays_exact():
    x = numpy.arange(12) + (1 << 60)
    assert_lazy_equals(Pool("avg", output_size=1, dtype="int64"), x, 5)


def test_a_global_pool_of_terabytes_has_only_small_tasks():
    x = da.ones((1 << 19, 1 << 19), chunks=1 << 13)
    graph = dict(poolkit.adaptive_avg_pool(x, 1).dask)
    assert max(len(task.dependencies) for task in graph.values()) == 4
    assert len(graph) < 3 * x.npartitions


def test_a_graph_grows_with_the_chunks_and_not_with_the_window():
    x = da.ones((3650, 2), chunks=(1, 2))
    for window in 30, 365, 3000:
        y = poolkit.avg_pool(x, window, 1, [(window - 1, 0)], axes=0)
        assert y.chunks == x.chunks
        assert sum(len(task.dependencies) for task in dict(y.dask).values()) < 8 * x.npartitions


def test_a_window_across_many_chunks():
    x = cases.values(0, (60, 3), FLOAT32)
    assert_lazy_equals(Pool("max", 25, 1, "same", axes=0, return_indices=True), x, (1, 2))


def test_chunks_follow_those_of_the_input():
    x = da.zeros((3, 100, 100), chunks=(1, 32, 40))
    assert poolkit.max_pool(x, (7, 7), 1, "same").chunks == x.chunks
    assert poolkit.max_pool(x, (3, 3), 2, 1).chunks == ((1, 1, 1), (16, 16, 16, 2), (20, 20, 10))


def test_a_block_reads_only_the_chunks_under_its_windows():
    read = []

    def chunk(block_id):
        read.append(block_id[0])
        return numpy.ones(10)

    x = da.map_blocks(chunk, chunks=((10,) * 6,), meta=numpy.empty(0))
    padded, blocks = poolkit.sum_pool(x, 3, 1, 1), poolkit.sum_pool(x, 5)
    assert read == []
    assert padded.blocks[2].compute().tolist() == [3] * 10 and sorted(read) == [1, 2, 3]
    assert blocks.blocks[5].compute().tolist() == [5, 5] and read[3:] == [5]


def test_names_tell_calls_apart_and_graphs_pickle():
    x = da.arange(12.0, chunks=5)
    first, again, other = (poolkit.max_pool(x, 3, stride) for stride in (2, 2, 3))
    assert first.name == again.name != other.name
    assert pickle.loads(pickle.dumps(first)).compute().tolist() == [2, 4, 6, 8, 10]


def test_keys_stay_apart_when_dask_fuses_tasks():
    x = da.from_array(numpy.arange(6), 2)
    assert poolkit.adaptive_max_pool(x, 2).compute().tolist() == [2, 5]
    assert poolkit.max_pool(x.rechunk(3), 1, 2, [(1, 0)]).compute().tolist()[1:] == [1, 3, 5]


def test_a_task_takes_one_thread(monkeypatch):
    counts, run = [], _engine.run

    def counting(*arguments):
        counts.append(poolkit.get_num_threads())
        return run(*arguments)

    monkeypatch.setattr(_engine, "run", counting)
    poolkit.set_num_threads(4)
    try:
        poolkit.max_pool(da.ones(8, chunks=4), 2).compute(scheduler="sync")
        assert (counts, poolkit.get_num_threads()) == ([1, 1], 4)
    finally:
        poolkit.set_num_threads(None)


def test_from_zarr_to_zarr_on_a_cluster_of_two_processes(tmp_path):
    from distributed import Client, LocalCluster

    x = cases.values(0, (64, 96), FLOAT32)
    pool, source, target = Pool("max", (3, 3), 2, 1), tmp_path / "x.zarr", tmp_path / "y.zarr"
    da.from_array(x, (16, 32)).to_zarr(source)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        pool(da.from_zarr(source)).to_zarr(target)
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert_same(da.from_zarr(target).compute(), pool(x), exact=True)


def test_explain_speaks_of_one_chunk():
    assert "(8, 4)" in Pool("max", (2, 2)).explain(da.ones((16, 16), chunks=(8, 4)))


def test_what_cannot_be_lazy_is_refused_by_name():
    x, pool = da.ones(8, chunks=4), Pool("max", 2)
    terabytes = da.ones((1 << 20, 1 << 20), chunks=1 << 13)
    for error, message, call in [
        (TypeError, "out is given", lambda: pool(x, out=numpy.empty(4))),
        (TypeError, "vjp cannot be lazy", lambda: pool.vjp(x)),
        (TypeError, "max_unpool cannot", lambda: poolkit.max_unpool(x, x.astype("int64"), 16)),
        (TypeError, "masked array", lambda: pool(da.ma.masked_less(x, 0))),
        (TypeError, "x's dtype is complex128", lambda: pool(x + 1j)),
        (ValueError, "compute_chunk_sizes", lambda: pool(x[x > 0])),
        (ValueError, "window spans 9", lambda: poolkit.max_pool(x, 9)),
        (ValueError, "needs blocks of shape", lambda: poolkit.avg_pool(terabytes, 1 << 17, 1)),
    ]:
        with pytest.raises(error, match=message):
            call()
