"""Maps the memory that a trainer shares with its proxy and the agent. proxy/channel.h describes it."""

import mmap
import os
from collections.abc import Iterator
from typing import Any

from mulligan._native import ffi, lib
from mulligan.points import Count

CHANNEL_BYTES: int = ffi.sizeof("mg_channel")
BOARD_BYTES: int = ffi.sizeof("mg_board")
ARENA_BYTES: int = 1 << lib.MG_ARENA_BITS

# Python's mmap cannot choose an address, and keeps a descriptor for every mapping.
_MAP_FIXED, _MAP_NORESERVE, _FAILED = 0x10, 0x4000, 2**64 - 1


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def pointer(address: int) -> Any:
    return ffi.cast("void *", address)


def _map(at: int, size: int, protection: int, flags: int, file: int, offset: int) -> int:
    address = address_of(
        lib.mmap(pointer(at), size, protection, flags | (_MAP_FIXED if at else 0), file, offset)
    )
    if address == _FAILED:
        raise OSError(ffi.errno, os.strerror(ffi.errno))
    return address


def map_file(file: int, size: int, at: int = 0, offset: int = 0) -> int:
    return _map(at, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, offset)


def reserve(size: int, at: int = 0) -> int:
    return _map(at, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE, -1, 0)


def unmap(address: int, size: int) -> None:
    lib.munmap(pointer(address), size)


def read_count(comm: Any) -> Count:
    """Most communicators never carry a send or a receive."""
    exchanges = tuple(ffi.unpack(comm.exchanges, min(comm.size, lib.MG_MAX_PEERS))) if comm.balance else ()
    return Count(comm.size, comm.collectives, comm.balance, comm.rank, exchanges)


class Channel:
    def __init__(self, channel_file: int, log_file: int, catalog_file: int) -> None:
        self.fields = ffi.cast("mg_channel *", map_file(channel_file, CHANNEL_BYTES))
        self.log_bytes = os.fstat(log_file).st_size
        # Twice in a row, so that no record wraps.
        self.log = reserve(2 * self.log_bytes)
        for half in (0, self.log_bytes):
            map_file(log_file, self.log_bytes, self.log + half)
        self.catalog = catalog_file

    def close(self) -> None:
        unmap(address_of(self.fields), CHANNEL_BYTES)
        unmap(self.log, 2 * self.log_bytes)
        del self.fields

    def record(self, position: int, kind: str = "record") -> Any:
        return ffi.cast(f"mg_{kind} *", self.log + position % self.log_bytes)

    def records(self, start: int, end: int) -> Iterator[tuple[int, Any]]:
        while start < end:
            record = self.record(start)
            if record.size < ffi.sizeof("mg_record") or record.op >= lib.MG_OP_COUNT:
                raise ValueError(f"the log is damaged at position {start}")
            yield start, record
            start += record.size

    def kernel_name(self, kernel: int) -> bytes:
        entry = self.fields.kernels[kernel]
        return os.pread(self.catalog, entry.name_bytes, entry.name)

    def module_image(self, kernel: int) -> bytes:
        entry = self.fields.kernels[kernel]
        return os.pread(self.catalog, entry.image_bytes, entry.image)


def trailer(record: Any) -> bytes:
    """What follows the struct of a typed record."""
    return bytes(ffi.buffer(record + 1, record.record.size - ffi.sizeof(record[0])))
