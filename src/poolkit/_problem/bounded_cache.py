"""The bounded cache behind every per-call look-up."""

import contextlib
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class BoundedCache(dict[Key, Item]):
    """A dict that forgets its oldest entries. Reading costs what a dict's does."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def keep(self, key: Key, item: Item) -> Item:
        # Threads may race to evict the same entry; a lock would have to survive a fork.
        while len(self) >= self._limit:
            with contextlib.suppress(RuntimeError, StopIteration):
                self.pop(next(iter(self)), None)
        self[key] = item
        return item
