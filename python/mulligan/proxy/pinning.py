"""Lets the device copy straight to and from a file of the agent's, which outlives the proxy.

Pinning takes up to a second for each GiB. So a thread does it, a piece at a time, and a piece stays pinned
for as long as the file has its pages.
"""

import bisect
import ctypes
import errno
import mmap
import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from mulligan._native import ffi, lib
from mulligan.host.memory import MIB, format_size
from mulligan.protocol.channel import map_file, pointer, unmap
from mulligan.proxy.vendor import VendorError, allow_slow, call, note_progress, result, state

PIECE_BYTES = 256 * MIB
"""The driver keeps the job's launches waiting while it registers one."""
_MADV_POPULATE_WRITE = 23
_RETRY_SECONDS = 0.01
_LULL_SECONDS, _LULL_TRIES = 0.01, 8
_madvise = ctypes.CDLL(None).madvise
_pageable: list[Any] = []
_refusals = deque[str]()


class _Piece(NamedTuple):
    start: int
    end: int
    address: int
    is_pinned: bool


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _await_lull() -> None:
    """Waits, but not long, until the device has work and is being given no more. That work hides a piece."""
    channel = state.channel
    for _ in range(_LULL_TRIES):
        dispatched = channel.dispatched
        time.sleep(_LULL_SECONDS)
        if channel.finished < dispatched == channel.dispatched:
            return


def take_refusals() -> Iterator[str]:
    """Why the driver has not pinned something, since the last call."""
    while _refusals:
        yield _refusals.popleft()
    if code := lib.mg_take_loan_refusal():
        error = VendorError(lib.MG_RUNTIME, "cudaHostRegister", code)
        if error.is_misuse:
            yield f"{error}, for the script's pinned memory"


def new_buffer(size: int) -> Any:
    """Pinned if the driver allows it. It is never freed, which would wait for the device."""
    try:
        with allow_slow():
            return ffi.cast("char *", result("void *", "cudaHostAlloc", size, lib.cudaHostAllocPortable))
    except VendorError as error:
        if not error.is_misuse:
            raise
        _refusals.append(f"{error}, for a buffer of {format_size(size)}")
        _pageable.append(ffi.new("char[]", size))
        return _pageable[-1]


class PinnedFile:
    """The agent may cut the file short at any time. Call `drop_cut_pages` before making it longer."""

    def __init__(self, file: int) -> None:
        self._file = file
        self._pieces: list[_Piece] = []
        self._wanted = 0
        self._pinned_end = 0
        self._is_awaited = self.is_refused = False
        self._thread = ThreadPoolExecutor(1, "pinning")
        self._work: Future[None] | None = None

    @property
    def pinned_bytes(self) -> int:
        """How much of the file, from its start, is pinned by now."""
        return min(self._pinned_end, self._wanted)

    @property
    def bytes_to_pin(self) -> int:
        return 0 if self.is_refused else max(os.fstat(self._file).st_size - self.pinned_bytes, 0)

    def extend(self, size: int) -> None:
        """The new pages are made as they are pinned."""
        if size > os.fstat(self._file).st_size:
            os.ftruncate(self._file, size)
        self.pin_in_background()

    def pin_in_background(self) -> None:
        """Pins all that the file holds."""
        size, devices = os.fstat(self._file).st_size, state.channel.devices_used
        if size > self._wanted and devices:
            self._wanted = size
            self._work = self._thread.submit(self._grow, devices.bit_length() - 1)

    def cover(self, size: int) -> None:
        """Waits until the host has this much memory, and it is mapped and, if the driver allows, pinned."""
        if size > self._wanted:
            with allow_slow():
                while not self._allocate(size):
                    time.sleep(_RETRY_SECONDS)
                self._is_awaited = True
                self.pin_in_background()
                assert self._work
                self._work.result()
                self._is_awaited = False

    def drop_cut_pages(self) -> None:
        """Pages that were cut off stay pinned, but are no longer the file's. The device must be idle."""
        if (size := os.fstat(self._file).st_size) >= self._wanted:
            return
        self._wanted = 0
        with allow_slow():
            assert self._work
            self._work.exception()
            while self._pieces and self._pieces[-1].end > _whole_pages(size):
                start, end, address, is_pinned = self._pieces.pop()
                self._pinned_end = min(self._pinned_end, start)
                if is_pinned:
                    call("cudaHostUnregister", pointer(address))
                unmap(address, end - start)
                note_progress()
        self._wanted = min(size, self._pieces[-1].end) if self._pieces else 0

    def spans(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """A range's parts, each as its address, its offset in the range and its size.

        The driver rejects a copy that spans two registrations.
        """
        at, index = offset, bisect.bisect(self._pieces, offset, key=lambda piece: piece.end)
        while at < offset + size:
            piece = self._pieces[index]
            end = min(piece.end, offset + size)
            yield piece.address + at - piece.start, at - offset, end - at
            at, index = end, index + 1

    def _allocate(self, size: int) -> bool:
        try:
            os.posix_fallocate(self._file, 0, size)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM):
                raise
            return False
        return True

    def _grow(self, device: int) -> None:
        start = self._pieces[-1].end if self._pieces else 0
        while (end := min(start + PIECE_BYTES, _whole_pages(self._wanted))) > start:
            address = map_file(self._file, end - start, offset=start)
            # Or the driver would make the pages, with its lock held.
            _madvise(ctypes.c_void_p(address), ctypes.c_size_t(end - start), _MADV_POPULATE_WRITE)
            if end - start == PIECE_BYTES and not (self._is_awaited or self.is_refused):
                _await_lull()
            is_pinned = not self.is_refused and self._register(device, address, start, end)
            self._pieces.append(_Piece(start, end, address, is_pinned))
            if is_pinned and start == self._pinned_end:
                self._pinned_end = end
            start = end

    def _register(self, device: int, address: int, start: int, end: int) -> bool:
        try:
            with allow_slow(lib.MG_PINNING):
                call("cudaSetDevice", device)
                call("cudaHostRegister", pointer(address), end - start, lib.cudaHostRegisterPortable)
        except VendorError as error:
            # A broken context is the loop's to find.
            if error.is_misuse and end <= _whole_pages(os.fstat(self._file).st_size):
                self.is_refused = True
                _refusals.append(f"{error}, with {format_size(start)} pinned")
            return False
        return True
