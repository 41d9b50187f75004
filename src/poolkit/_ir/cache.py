"""Compiled kernels, in memory and on disk. The disk's part may be deleted at any time."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import platformdirs

from poolkit._problem.lock import GENERATING

MAX_ENTRIES = 4096
MAX_BYTES = 256 << 20
_STOCKTAKING = 32

Code = TypeVar("Code")

_loaded: dict[tuple[Hashable, str], Any] = {}


def _fingerprint(root: Path) -> bytes:
    """Changes with anything that could change a kernel's code; empty if no source is to be seen."""
    sources = b"".join(path.read_bytes() for path in sorted(root.rglob("*.py")))
    return sources and hashlib.sha256(llvmlite.__version__.encode() + sources).digest()


# Taken as the generator loads: later, an upgrade may have replaced a running process's files.
_GENERATOR = _fingerprint(Path(__file__).parents[1])


def folder() -> Path:
    root = os.environ.get("POOLKIT_CACHE_DIR") or platformdirs.user_cache_dir("poolkit")
    return Path(root).expanduser() / "kernels"


def load(
    label: str,
    what: object,
    owner: Hashable,
    build: Callable[[str], bytes],
    link: Callable[[str, bytes], Code],
) -> Code:
    """`link(symbol, build(symbol))`, once for each `owner`, `label` and `repr(what)`.

    The symbol holds the label, so that a profile says which code ran.
    """
    digest = hashlib.sha256(_GENERATOR + repr(what).encode()).hexdigest()
    symbol = f"poolkit_{label}_{digest[:32]}"
    with GENERATING:
        if (owner, symbol) not in _loaded:
            _loaded[owner, symbol] = link(symbol, _fetch(symbol, build))
        code: Code = _loaded[owner, symbol]
        return code


def _seal(symbol: str, code: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + code).digest()


def _fetch(symbol: str, build: Callable[[str], bytes]) -> bytes:
    home = _private_folder() if _GENERATOR else None
    if home is None:
        return build(symbol)
    with contextlib.suppress(OSError):
        entry = (home / symbol).read_bytes()
        if entry[:32] == _seal(symbol, entry[32:]):
            return entry[32:]
    code = build(symbol)
    with contextlib.suppress(OSError):  # a full or read-only disk only costs time
        _write(home / symbol, _seal(symbol, code) + code)
        # Taking stock of a large folder costs as much as compiling, so few writes do.
        if len(os.listdir(home)) <= _STOCKTAKING or int(symbol[-4:], 16) % _STOCKTAKING == 0:
            _evict(home)
    return code


def _write(path: Path, entry: bytes) -> None:
    """Readers see all of it or none."""
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix="poolkit_draft")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _private_folder() -> Path | None:
    """Entries are machine code, so nobody else may be able to put one there."""
    try:
        home = folder()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = home.stat()
    except (OSError, RuntimeError):  # the second if the user has no home
        return None
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        warnings.warn(
            f"poolkit does not cache kernels in {home}, because other users can write there; "
            "set POOLKIT_CACHE_DIR to a folder of your own",
            stacklevel=1,
        )
        return None
    return home


def _evict(home: Path) -> None:
    entries = []
    for path in home.glob("poolkit_*"):
        with contextlib.suppress(FileNotFoundError):  # other processes evict too
            entries.append((path.stat(), path))
    entries.sort(key=lambda entry: entry[0].st_mtime_ns, reverse=True)
    kept = 0
    for number, (status, path) in enumerate(entries):
        kept += status.st_size
        if number >= MAX_ENTRIES or kept > MAX_BYTES:
            path.unlink(missing_ok=True)
