"""The native table in which a warm call finds its plan, with no Python and no lock.

A key is an array of words, which a front makes from what it is given: sizes, strides, dtypes and
options. On a miss the front asks Python, which plans the call and `publish`es it under that key.

The table is set-associative, and so bounded. A reader pins a slot by counting itself in. A writer
takes only a slot that nobody has pinned, so an entry is never freed under a call.
"""

import array
import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from poolkit._ir.builder import State
from poolkit._ir.values import MASK, Value, equal
from poolkit._problem.lock import GENERATING

from .function import Function, Record, Words, compiled, immortal, word_fields
from .launches import Table

SETS, WAYS = 256, 8

_WRITING = -(1 << 62)
_GOLDEN_RATIO = 0x9E37_79B9_7F4A_7C15 - (1 << 64)


class _Slot(ctypes.Structure):
    _fields_ = word_fields("readers hash entry unused")


class Entry(ctypes.Structure):
    """A key, its plan's `Table` (or 0), and an array of words that its front likes to have."""

    _fields_ = word_fields("key key_words table details")


_slots = immortal((_Slot * (SETS * WAYS))())
_owners: dict[int, object] = immortal({})
_victims = itertools.count()


def _hash(f: Function, key: Value, count: Value) -> Value:
    def mix(index: Value, state: State) -> State:
        product = (state[0] ^ Words(key)[index]) * _GOLDEN_RATIO
        return (product ^ (product >> 29),)

    # Never 0, which marks an empty slot, and never negative.
    return (f.fold(0, count, (count,), mix)[0] & ((1 << 62) - 1)) | (1 << 62)


def _pin(f: Function, key: Value, count: Value) -> None:
    hashed = _hash(f, key, count)
    first = f.imported("slots") + (hashed & SETS - 1) * (WAYS * ctypes.sizeof(_Slot))

    def same_word(stored: Words, index: Value, state: State) -> State:
        return (state[0] & equal(stored[index], Words(key)[index]),)

    def is_usable(entry: Record) -> Value:
        """Whether it has this key, and its plan is not due for a look from Python."""
        alike = equal(entry.key_words, count)
        length = count & alike.spread(count.type)
        (alike,) = f.fold(0, length, (alike,), functools.partial(same_word, Words(entry.key)))
        plan = Record(entry.table, Table)
        (fresh,) = f.choose(
            equal(entry.table, 0),
            lambda: (f.constant(MASK, 1),),
            lambda: (plan.calls < plan.hot_calls,),
        )
        return alike & fresh

    def try_way(way: Value) -> None:
        slot = Record(first + way * ctypes.sizeof(_Slot), _Slot)
        with f.when(equal(slot.pointer("hash").load_atomic(), hashed)):
            with f.when(slot.pointer("readers").atomic("add", f.index(1)) >= 0):  # noqa: SIM117
                with f.when(is_usable(Record(slot.entry, Entry))):
                    f.leave(slot.address)
            unpin(f, slot.address)

    f.loop(0, WAYS, try_way)


def entry_in(slot: Value) -> Any:
    """The `Entry` record in a pinned slot."""
    return Record(Record(slot, _Slot).entry, Entry)


def unpin(f: Function, slot: Value) -> None:
    Record(slot, _Slot).pointer("readers").atomic("add", f.index(-1))


def _replace(f: Function, address: Value, hashed: Value, entry: Value) -> Value:
    slot = Record(address, _Slot)
    taken = slot.pointer("readers").exchange_if(0, _WRITING)
    with f.when(taken):
        slot.entry = entry
        slot.pointer("hash").atomic("xchg", hashed)
        slot.pointer("readers").atomic("add", f.index(-_WRITING))
    return taken


@functools.cache
def pin() -> int:
    """The address of `pin(key, words)`, which gives a slot to `unpin` later, or 0 on a miss."""
    return compiled("pin", _pin, {"slots": ctypes.addressof(_slots)})


@functools.cache
def _from_python(emit: Any, parameters: int) -> Any:
    address = compiled(emit.__name__.strip("_"), emit, {})
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * (1 + parameters))(address)


def publish(key: bytes, table: Table | None, details: Sequence[int], owner: object) -> None:
    """Let native callers find a table under `key`. `owner` lives as long as they can.

    If calls are using every slot that the key could have, it is left out and will miss again.
    """
    words = array.array("q", key) + array.array("q", details)
    address, count = words.buffer_info()[0], len(key) // 8
    entry = Entry(address, count, ctypes.addressof(table) if table else 0, address + len(key))
    with GENERATING:
        hashed = _from_python(_hash, 2)(address, count)
        first, victim = hashed % SETS * WAYS, next(_victims)
        ways = [first + (victim + way) % WAYS for way in range(WAYS)]
        same = [way for way in ways if _slots[way].hash == hashed]
        for way in same or sorted(ways, key=lambda way: _slots[way].hash != 0):
            # Both entries have an owner throughout, wherever Ctrl-C may land.
            old, new = _owners.get(way), (words, entry, table, owner)
            _owners[way] = old, new
            slot = ctypes.addressof(_slots[way])
            replaced = _from_python(_replace, 3)(slot, hashed, ctypes.addressof(entry))
            _owners[way] = new if replaced else old
            if replaced:
                return
