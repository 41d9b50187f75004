"""Executable memory. Images lie side by side in large blocks, which are never freed.

Each image has whole pages, which are written and only then made executable. Linux joins
neighbouring pages with the same rights into one mapping, and allows a process only about 65,000.
"""

import ctypes
import mmap
import sys
from ctypes import c_int, c_size_t, c_void_p

_BLOCK_BYTES = 4 << 20

_next = _end = 0


def place(image: bytes) -> int:
    """The address of an executable copy. The caller holds the generator's lock."""
    global _next, _end
    size = len(image) + -len(image) % mmap.PAGESIZE
    if _next + size > _end:
        block_bytes = max(size, _BLOCK_BYTES)
        block = _allocate(block_bytes)
        if block is None:
            raise MemoryError(f"poolkit could not get {block_bytes} bytes for its kernels")
        _next, _end = block, block + block_bytes
    address, _next = _next, _next + size
    ctypes.memmove(address, image, len(image))
    if not _make_executable(address, size):
        raise PermissionError(
            "poolkit generates its kernels at run time, but this process may not make memory "
            "executable: lift that rule, such as systemd's MemoryDenyWriteExecute or SELinux's "
            "deny_execmem"
        )
    return address


if sys.platform == "win32":
    _COMMIT_AND_RESERVE, _READ_WRITE, _READ_EXECUTE = 0x3000, 0x04, 0x20
    _system = ctypes.WinDLL("kernel32")
    _system.VirtualAlloc.restype = c_void_p

    def _allocate(size: int) -> int | None:
        return _system.VirtualAlloc(None, c_size_t(size), _COMMIT_AND_RESERVE, _READ_WRITE)

    def _make_executable(address: int, size: int) -> bool:
        span, before = (c_void_p(address), c_size_t(size)), ctypes.byref(c_int())
        allowed = _system.VirtualProtect(*span, _READ_EXECUTE, before)
        _system.FlushInstructionCache(c_void_p(-1), *span)
        return bool(allowed)

else:
    _system = ctypes.CDLL(None)
    _system.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_size_t
    _system.mmap.restype = ctypes.c_ssize_t

    def _allocate(size: int) -> int | None:
        rights, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON
        address: int = _system.mmap(None, size, rights, kind, -1, 0)
        return None if address == -1 else address

    def _make_executable(address: int, size: int) -> bool:
        span = c_void_p(address), c_size_t(size)
        if sys.platform == "darwin":  # Linux does this itself
            _system.sys_icache_invalidate(*span)
        return not _system.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC)
