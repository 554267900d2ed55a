"""Maps the memory that a trainer shares with its proxy and the agent. proxy/channel.h describes it."""

import mmap
import os
from collections.abc import Iterator
from typing import Any

from mulligan._native import ffi, lib
from mulligan.errors import MulliganError
from mulligan.protocol.points import Count

CHANNEL_BYTES: int = ffi.sizeof("mg_channel")
BOARD_BYTES: int = ffi.sizeof("mg_board")
ARENA_BYTES: int = 1 << lib.MG_ARENA_BITS

# Python's mmap cannot choose an address, and keeps a descriptor for every mapping.
_MAP_FIXED, _MAP_NORESERVE, _FAILED = 0x10, 0x4000, 2**64 - 1
_LONGEST_NAME = 1 << 20


class DamagedLog(MulliganError, ValueError):
    """The log, the channel or the catalog holds something that the shim cannot have written."""

    def __init__(self, position: int | None, flaw: str) -> None:
        where = "" if position is None else f" at position {position}"
        super().__init__(
            f"the log is damaged{where}: {flaw}; look for a stray write in the script's native code"
        )
        self.position = position


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def pointer(address: int) -> Any:
    return ffi.cast("void *", address)


def _map(at: int, size: int, protection: int, flags: int, file: int, offset: int) -> int:
    flags |= _MAP_FIXED if at else 0
    address = address_of(lib.mmap(pointer(at), size, protection, flags, file, offset))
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
    size, rank, balance = comm.size, comm.rank, comm.balance
    if size < 0 or rank < 0:
        raise DamagedLog(None, f"a communicator has rank {rank} of {size}")
    exchanges = tuple(ffi.unpack(comm.exchanges, min(size, lib.MG_MAX_PEERS))) if balance else ()
    return Count(size, comm.collectives, balance, rank, exchanges)


class Channel:
    """The script can write to all of it, so whatever reads a record or the catalog may raise DamagedLog."""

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
        """With a `kind`, it is a copy, which no stray write can change while it is being read."""
        end = self.fields.tail
        record = self._checked(position, end, lib.MG_IN_LOG)
        if kind == "record":
            return record
        copy = ffi.buffer(record, min(record.size, end - position))[:]
        header = ffi.cast("mg_record *", ffi.from_buffer(copy))
        self._check(header, position, len(copy), lib.MG_IN_LOG)
        if header.op != getattr(lib, f"MG_OP_{kind}"):
            raise DamagedLog(position, f"the record is no {kind}")
        return ffi.from_buffer(f"mg_{kind} *", copy)

    def records(self, start: int, end: int, place: int = lib.MG_IN_LOG) -> Iterator[tuple[int, Any]]:
        if start < end > self.fields.tail:
            raise DamagedLog(end, "that is past its end")
        while start < end:
            record = self._checked(start, end, place)
            size = record.size or 1  # zeroed since the check, which the next one then finds
            yield start, record
            start += size

    def _checked(self, position: int, end: int, place: int) -> Any:
        if position < 0 or position % 8 or not 0 < end - position <= self.log_bytes:
            raise DamagedLog(position, f"no record can be there if it ends at {end}")
        record = ffi.cast("mg_record *", self.log + position % self.log_bytes)
        self._check(record, position, end - position, place)
        return record

    def _check(self, record: Any, position: int, room: int, place: int) -> None:
        flaw = lib.mg_record_flaw(record, room, place, self.fields.arena)
        if not flaw and place == lib.MG_IN_LOG:  # a group's checksum covers its members
            flaw = lib.mg_checksum_flaw(record, room, position % self.log_bytes)
        if flaw:
            raise DamagedLog(position, ffi.string(flaw).decode())

    def read_catalog(self, at: int, size: int, position: int | None = None) -> bytes:
        """`position` is that of the record that refers to it."""
        if not size or at + size > os.fstat(self.catalog).st_size:
            raise DamagedLog(position, f"the catalog has no entry of {size} bytes at {at}")
        entry, checksum = os.pread(self.catalog, size, at), os.pread(self.catalog, 8, at + size)
        if int.from_bytes(checksum, "little") != lib.mg_log_checksum(entry, len(entry), at):
            raise DamagedLog(position, f"the catalog's entry at {at} does not have its checksum")
        return entry

    def kernel_name(self, kernel: int, position: int | None = None) -> bytes:
        entry = self._kernel(kernel, position)
        at, size = entry.name, entry.name_bytes
        if size > _LONGEST_NAME or b"\0" in (name := self.read_catalog(at, size, position)):
            raise DamagedLog(position, f"kernel {kernel} has no name")
        return name

    def module_image(self, kernel: int, position: int | None = None) -> bytes:
        entry = self._kernel(kernel, position)
        return self.read_catalog(entry.image, entry.image_bytes, position)

    def _kernel(self, kernel: int, position: int | None) -> Any:
        if not 0 <= kernel < lib.MG_MAX_KERNELS or not self.fields.kernels[kernel].name_bytes:
            raise DamagedLog(position, f"there is no kernel {kernel}")
        return self.fields.kernels[kernel]

    def position_of(self, record: Any) -> int:
        """Of one that is still in the log."""
        last = self.fields.tail - 1
        return int(last - (last - address_of(record) + self.log) % self.log_bytes)


def trailer(record: Any) -> bytes:
    """What follows the struct of a typed record."""
    return bytes(ffi.buffer(record + 1, record.record.size - ffi.sizeof(record[0])))
