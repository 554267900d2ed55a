"""A running trainer's log as its own stray write would find it, and copies of one to damage at leisure."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from mulligan._native import ffi, lib

from mulligan.protocol.channel import CHANNEL_BYTES, Channel
from tests.harness.cluster import wait_for


def _open_shared(pid, *names):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(names):
                return os.open(link, os.O_RDWR)
    raise AssertionError(f"process {pid} holds no {names}")


@contextlib.contextmanager
def _mapped(*files):
    channel = Channel(*files)
    try:
        yield channel
    finally:
        channel.close()
        for file in files:
            os.close(file)


@contextlib.contextmanager
def channel_of(pid):
    """Of a trainer that is being held, once its proxy has caught up."""
    log = _open_shared(pid, "/memfd:mulligan-log")
    files = _open_shared(pid, "/memfd:mulligan-channel"), log, _open_shared(pid, "/memfd:mulligan-catalog")
    with _mapped(*files) as channel:
        wait_for(lambda: channel.fields.dispatched == channel.fields.tail, "the proxy to catch up")
        yield channel


def log_of(channel):
    """Writable. A short job's positions are offsets into it."""
    return ffi.buffer(ffi.cast("char *", channel.log), channel.log_bytes)


def covered_bytes(record):
    """By a record's first checksum, which they begin with."""
    kind = {lib.MG_OP_upload: "mg_upload", lib.MG_OP_download: "mg_download"}.get(record.op)
    return min(record.size, ffi.offsetof(kind, "data_checksum")) if kind else record.size


def forge_checksum(channel, start, end):
    """Of a damaged record, so that it gets to the checks behind that."""
    record = ffi.cast("mg_record *", channel.log + start)
    covered = log_of(channel)[start + 8 : max(start + 8, min(end, start + covered_bytes(record)))]
    record.checksum = lib.mg_log_checksum(covered, len(covered), start)


def _file_of(data, size):
    file = os.memfd_create("copy")
    os.ftruncate(file, size)
    os.pwrite(file, data, 0)
    return file


@dataclass
class Recording:
    fields: bytes
    log: bytes
    catalog: bytes

    @classmethod
    def of(cls, pid):
        with channel_of(pid) as channel:
            # The copy's tail counts: NCCL's watchdog thread appends even while the script is held.
            fields = ffi.buffer(channel.fields)[:]
            log = log_of(channel)[: ffi.from_buffer("mg_channel *", fields).tail]
            assert channel.fields.head == 0
            return cls(fields, log, os.pread(channel.catalog, os.fstat(channel.catalog).st_size, 0))

    def channel(self):
        room = (len(self.log) | 0xFFFFF) + 1
        parts = (self.fields, CHANNEL_BYTES), (self.log, room), (self.catalog, len(self.catalog))
        return _mapped(*(_file_of(*part) for part in parts))
