"""Reads kernels' parameter layouts and variables from a module's metadata. Machine code is never read."""

import contextlib
import hashlib
import re
import socket
import struct
from collections.abc import Iterator

import zstandard

from mulligan_sim import sockets

Layout = list[tuple[int, int]]  # each parameter's offset and size

_QUESTION = struct.Struct("<3Q")
_LZ4, _ZSTD = 0x2000, 0x8000
_SECTION = struct.Struct("<IIQQQQI")
_SYMBOL = struct.Struct("<IBBHQQ")
_SYMBOL_TABLE, _NO_BITS = 2, 8
_LARGEST_VALUE = 65536  # the larger ones are cuRAND's tables, which only real kernels read
_SIZED_ATTRIBUTE, _KPARAM_INFO, _KPARAM_INFO_V2 = 4, 0x17, 0x45
_PTX_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PTX_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?")
_PTX_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+(\d+)\s+)?\.[busf](\d+)[^,\[]*(?:\[(\d+)\])?")


def serve(listener: socket.socket) -> None:
    """Answers `simulator/modules.c`. Restarted contexts load the same modules, so answers are kept."""
    answers: dict[bytes, bytes] = {}
    while True:
        with sockets.accept(listener) as connection, contextlib.suppress(EOFError, ConnectionError):
            size, flags, plain_size = _QUESTION.unpack(sockets.receive(connection, _QUESTION.size))
            code = sockets.receive(connection, size)
            key = hashlib.sha256(code).digest()
            if key not in answers:
                answers[key] = _answer(code, flags, plain_size)
            connection.sendall(struct.pack("<Q", len(answers[key])) + answers[key])


def _answer(code: bytes, flags: int, plain_size: int) -> bytes:
    """A line for each kernel and variable; nothing at all if the image is invalid."""
    try:
        if flags & _ZSTD:
            code = zstandard.decompress(code, plain_size)
        elif flags & _LZ4:
            code = _decompress_lz4(code, plain_size)
        is_elf = code.startswith(b"\x7fELF")
        kernels = dict(_read_elf(code) if is_elf else _read_ptx(code.decode()))
        variables = list(_read_variables(code)) if is_elf else []
    except (ValueError, IndexError, struct.error, zstandard.ZstdError):
        return b""
    lines = (name + "".join(f" {at} {size}" for at, size in layout) for name, layout in kernels.items())
    return ("\n" + "\n".join([*lines, *variables]) + "\n").encode()


def _decompress_lz4(block: bytes, plain_size: int) -> bytes:
    """Compilers before CUDA 13 use LZ4 blocks, which are too simple to be worth a dependency."""
    plain = bytearray()
    source = iter(block)

    def length(nibble: int) -> int:
        more = 255 if nibble == 15 else 0
        while more == 255:
            more = next(source, 0)
            nibble += more
        return nibble

    for token in source:
        plain += bytes(next(source, 0) for _ in range(length(token >> 4)))
        if len(plain) >= plain_size:
            break
        distance = next(source, 0) | next(source, 0) << 8
        count = length(token & 15) + 4
        if not 0 < distance <= len(plain):
            raise ValueError("not an LZ4 block")
        start = len(plain) - distance
        plain += (plain[start : start + count] * (count // distance + 1))[:count]
    return bytes(plain)


def _read_ptx(text: str) -> Iterator[tuple[str, Layout]]:
    text = _PTX_COMMENT.sub("", text)
    if not text.lstrip().startswith(".version") or ".target" not in text:
        raise ValueError("not PTX")
    for name, parameters in _PTX_ENTRY.findall(text):
        layout: Layout = []
        offset = 0
        for alignment, bits, count in _PTX_PARAMETER.findall(parameters):
            offset += -offset % int(alignment or int(bits) // 8)
            layout.append((offset, int(bits) // 8 * int(count or 1)))
            offset += layout[-1][1]
        yield name, layout


def _text(elf: bytes, at: int) -> str:
    return elf[at : elf.index(0, at)].decode()


def _sections(elf: bytes) -> list[tuple[str, int, int, int, int]]:
    """Each one's name, type, start, size and linked section."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, count, names_index = struct.unpack_from("<3H", elf, 0x3A)
    sections = [_SECTION.unpack_from(elf, table + index * entry_size) for index in range(count)]
    names = sections[names_index][4]
    return [
        (_text(elf, names + at), kind, start, size, link) for at, kind, _, _, start, size, link in sections
    ]


def _read_elf(elf: bytes) -> Iterator[tuple[str, Layout]]:
    for name, _, start, size, _ in _sections(elf):
        if name.startswith(".nv.info."):
            yield name.removeprefix(".nv.info."), _read_parameters(elf[start : start + size])


def _read_variables(elf: bytes) -> Iterator[str]:
    sections = _sections(elf)
    for _, kind, start, size, link in sections:
        symbols = _SYMBOL.iter_unpack(elf[start : start + size]) if kind == _SYMBOL_TABLE else ()
        for name_at, _, _, index, offset, length in symbols:
            if (
                length
                and index < len(sections)
                and sections[index][0].startswith((".nv.global", ".nv.constant3"))
            ):
                _, home_kind, home, _, _ = sections[index]
                name = _text(elf, sections[link][2] + name_at)
                is_kept = home_kind != _NO_BITS and (length <= _LARGEST_VALUE or name == "sim_source")
                yield f"={name} {length} {elf[home + offset : home + offset + length * is_kept].hex()}"


def _read_parameters(attributes: bytes) -> Layout:
    found = {}
    at = 0
    while at < len(attributes):
        form, attribute, size = struct.unpack_from("<BBH", attributes, at)
        at += 4
        if form == _SIZED_ATTRIBUTE:
            if attribute in (_KPARAM_INFO, _KPARAM_INFO_V2):
                _, ordinal, offset, packed = struct.unpack_from("<IHHI", attributes, at)
                found[ordinal] = (offset, packed >> 18 if attribute == _KPARAM_INFO else packed & 0xFFFF)
            at += size
    return [found[ordinal] for ordinal in sorted(found)]
