"""LLVM IR -> a function in this process."""

import contextlib
import os
import struct
import sys
from collections.abc import Callable, Sequence

from poolkit._ir import cache, compiler
from poolkit._ir.target import Target

from . import linker, pages


def load(
    label: str,
    what: object,
    target: Target,
    source: Callable[[str], str],
    imports: Sequence[int] = (),
) -> int:
    """The address of the function `source(symbol)`, whose text `repr(what)` determines.

    `label` starts its symbol. `imports` are addresses in this process, which the function reads
    from a table, so that its code is the same in every process.
    """
    table = struct.pack(f"{len(imports)}Q", *imports)
    return cache.load(
        label,
        (what, target),
        table,
        lambda symbol: linker.link(compiler.to_object(source(symbol), target)),
        lambda symbol, image: _place(symbol, image + table),
    )


def _place(symbol: str, image: bytes) -> int:
    address = pages.place(image)
    # Python's own switch for Linux's perf, which looks for generated code's names in this file.
    if sys.platform == "linux" and os.environ.get("PYTHONPERFSUPPORT", "0") != "0":
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        path = f"/tmp/perf-{os.getpid()}.map"
        with contextlib.suppress(OSError), open(os.open(path, flags, 0o600), "w") as names:
            names.write(f"{address:x} {len(image):x} {symbol}\n")
    return address
