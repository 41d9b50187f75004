"""An ELF object of one function -> an image that runs at any page's start.

The image is the code, then its constants. They stay within reach of each other and take one memory
mapping, neither of which LLVM's own JIT promises. The one name that the code may leave undefined
is `IMPORTS`: the table of addresses that the loader puts right after the image.
"""

import struct
from typing import NamedTuple

IMPORTS = "imports"

_RELOCATIONS, _SYMBOLS = 4, 2  # kinds of section
_LOADED, _CODE = 2, 4  # a section's flags

_X86_RELATIVE = 2, 4  # PC32, PLT32
_ARM_PAGE = 275  # ADR_PREL_PG_HI21
# The low 12 bits of an address, in an addition or in an access of 2**n bytes.
_ARM_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    align: int
    entry_size: int


def link(elf: bytes) -> bytes:
    """The image, whose first byte is the function's."""
    (headers,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [_Section(*fields) for fields in _rows("<IIQQQQIIQQ", elf, headers, 64 * count)]
    loaded = [number for number, section in enumerate(sections) if section.flags & _LOADED]
    image, starts = bytearray(), {}
    for number in sorted(loaded, key=lambda number: not sections[number].flags & _CODE):
        section = sections[number]
        image += bytes(-len(image) % max(section.align, 1))
        starts[number] = len(image)
        image += elf[section.offset : section.offset + section.size]
    image += bytes(-len(image) % 8)

    (table,) = [section for section in sections if section.kind == _SYMBOLS]
    symbols = _rows("<IxxHQ8x", elf, table.offset, table.size)

    def address_of(symbol: int) -> int:
        name_offset, home, value = symbols[symbol]
        if home:
            return starts[home] + value
        name = elf[sections[table.link].offset + name_offset :].partition(b"\0")[0].decode()
        if name != IMPORTS:
            raise RuntimeError(f"LLVM's code calls {name}, which poolkit does not provide")
        return len(image)

    for section in sections:
        if section.kind == _RELOCATIONS:
            for offset, kind, symbol, addend in _rows("<QIIq", elf, section.offset, section.size):
                _relocate(image, kind, starts[section.info] + offset, address_of(symbol) + addend)
    return bytes(image)


def _rows(layout: str, elf: bytes, offset: int, size: int) -> list[tuple[int, ...]]:
    return list(struct.iter_unpack(layout, elf[offset : offset + size]))


def _relocate(image: bytearray, kind: int, at: int, address: int) -> None:
    (word,) = struct.unpack_from("<I", image, at)
    if kind in _X86_RELATIVE:
        word = (address - at) % (1 << 32)
    elif kind == _ARM_PAGE:
        high, low = divmod(((address >> 12) - (at >> 12)) % (1 << 21), 4)
        word |= (low << 29) | (high << 5)
    elif kind in _ARM_OFFSET_SHIFTS:
        word |= ((address % 4096) >> _ARM_OFFSET_SHIFTS[kind]) << 10
    else:
        raise RuntimeError(f"LLVM's code has a relocation of kind {kind}, which poolkit lacks")
    struct.pack_into("<I", image, at, word)
