"""The native entry and the native look-up, with stand-ins for a GPU's driver."""

import ctypes
import struct
import threading
import weakref
from dataclasses import dataclass

import numpy
import pytest
from support.emulator import Emulator, emulator

import poolkit
from poolkit._gpu.runtime import driver, launch
from poolkit._native import lookup
from poolkit._native.function import Words, address_of, compiled
from poolkit._native.launches import NEVER, Launch, Table, entry_from_python
from poolkit._plan import Plan
from poolkit._plan.plan import HOT_CALLS, forget_shapes
from poolkit._problem.dtypes import FLOAT32

WORD = ctypes.c_int64


@pytest.mark.parametrize(("current", "failure"), [(7, 0), (0, 0), (8, 701)])
def test_a_gpu_launch_reaches_the_driver_whole_and_in_its_context(monkeypatch, current, failure):
    calls = []

    def launched(code, *arguments):
        *shape, parameters, extra = arguments
        words = (WORD * 7).from_address(WORD.from_address(parameters).value)
        calls.append((code, *shape, list(words), extra))
        return failure

    stand_ins = {
        "cuCtxGetCurrent": (1, lambda at: setattr(WORD.from_address(at), "value", current) or 0),
        "cuCtxPushCurrent": (1, lambda context: calls.append(context) or 0),
        "cuCtxPopCurrent": (1, lambda at: calls.append("popped") or 0),
        "cuLaunchKernel": (11, launched),
    }
    functions = {
        name: ctypes.CFUNCTYPE(ctypes.c_int, *[WORD] * count)(function)
        for name, (count, function) in stand_ins.items()
    }
    monkeypatch.setattr(driver, "address", lambda name: address_of(functions[name]))
    fields = {"start": launch.start.__wrapped__(), "context": 7, "end": 90, "threads": 64}
    both = (Launch * 2)(
        *[Launch.of(struct.pack("q", -n), code=n, shared_bytes=512, **fields) for n in (1, 2)]
    )
    table = Table(ctypes.addressof(both), count=2, frame_words=6, workspace=256)
    frame = struct.pack("6q", 10, 11, 4096, 0, 12, 13)
    assert entry_from_python()(ctypes.addressof(table), frame, 55) == failure
    expected = []
    for n in (1,) if failure else (1, 2):
        call = n, 90, 1, 1, 64, 1, 1, 512, 55, [-n, 10, 11, 4096, 4352, 12, 13], 0
        expected += [call] if current == 7 else [7, call, "popped"]
    assert calls == expected


def test_a_hot_plan_loads_nothing_while_its_stream_is_captured():
    capturing, loads = [True], []

    @dataclass(frozen=True)
    class Capturing(Emulator):
        def may_load(self, stream):
            return not capturing

        def load(self, label, template):
            loads.append(template)
            return super().load(label, template)

    x, y = numpy.arange(8, dtype="float32"), numpy.empty(4, "float32")
    job = poolkit.Pool("max", 2)._forward(x.shape, FLOAT32)
    plan = Plan(job, [x.strides, y.strides], Capturing(**vars(emulator())), 4)
    forget_shapes()
    plan.compile(allowed=0)
    for expected in (1, 2, 2):
        for _ in range(2 * HOT_CALLS):
            plan.run([x.ctypes.data, y.ctypes.data])
        assert len(loads) == expected and y.tolist() == [1, 3, 5, 7]
        capturing.clear()


def _first_detail(f, key, count, stays):
    slot = f.invoke("pin", key, count)
    with f.when(slot < 1):
        f.leave(f.index(-1))
    detail = Words(lookup.entry_in(slot).details)[0]
    with f.when(stays < 1):
        lookup.unpin(f, slot)
    return detail


def find(key, stays=False):
    """The first detail under a key, or -1."""
    address = compiled("first_detail", _first_detail, {"pin": lookup.pin()})
    function = ctypes.CFUNCTYPE(WORD, ctypes.c_char_p, WORD, WORD)(address)
    return function(key, len(key) // 8, stays)


def key_of(*words):
    return struct.pack(f"{len(words) + 1}q", -77, *words)


class Owner:
    pass


def test_a_key_finds_only_its_own_entry():
    lookup.publish(key_of(1, 2), None, [12], None)
    lookup.publish(key_of(1, 2, 0), None, [120], None)
    assert [find(key_of(*words)) for words in [(1, 2), (1, 2, 0), (2, 1), (1,)]] == [
        12,
        120,
        -1,
        -1,
    ]
    lookup.publish(key_of(1, 2), None, [13], None)
    assert find(key_of(1, 2)) == 13


def test_a_plan_that_has_become_hot_misses():
    table = Table(calls=4, hot_calls=5)
    lookup.publish(key_of(3), table, [3], None)
    assert find(key_of(3)) == 3
    table.calls = 5
    assert find(key_of(3)) == -1
    table.hot_calls = NEVER
    assert find(key_of(3)) == 3


def test_the_table_is_bounded_and_keeps_what_is_in_use():
    owners, room = weakref.WeakSet(), lookup.SETS * lookup.WAYS
    lookup.publish(key_of(4), None, [4], None)
    assert find(key_of(4), stays=True) == 4
    for number in range(6 * room):
        owners.add(owner := Owner())
        lookup.publish(key_of(5, number), None, [number], owner)
    assert room // 2 < len(owners) <= room and find(key_of(4)) == 4


def test_threads_read_while_another_adds_and_evicts():
    done, wrong, hits = threading.Event(), [], []

    def read():
        while not done.is_set():
            found = [(number, find(key_of(6, number))) for number in range(0, 5000, 37)]
            wrong.extend(pair for pair in found if pair[1] not in (-1, pair[0]))
            hits.append(sum(detail >= 0 for _, detail in found))

    readers = [threading.Thread(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    for number in list(range(5000)) * 2:
        lookup.publish(key_of(6, number), None, [number], None)
    done.set()
    for reader in readers:
        reader.join()
    assert not wrong and sum(hits) > 0
