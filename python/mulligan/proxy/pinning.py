"""Lets the device copy straight to and from a file of the agent's, which outlives the proxy."""

import contextlib
import os

from mulligan._native import lib
from mulligan.channel import map_file, pointer, unmap
from mulligan.proxy.vendor import VendorError, call


class PinnedFile:
    def __init__(self, file: int) -> None:
        self._file = file
        self.address = self.size = 0
        self.is_pinned = False
        """The driver may refuse. Copies then wait for the device, and are no less right."""

    def cover(self, size: int) -> None:
        """Maps at least this much. That may wait for the device. Raises OSError if there is no room."""
        if not self.covers(size):
            self._release()
            os.posix_fallocate(self._file, 0, size)
            self.address, self.size = map_file(self._file, size), size
            with contextlib.suppress(VendorError):
                call("cudaHostRegister", pointer(self.address), size, lib.cudaHostRegisterPortable)
                self.is_pinned = True

    def covers(self, size: int) -> bool:
        """Pages that the agent has cut off stay pinned, but are no longer the file's."""
        return not size or size <= self.size <= os.fstat(self._file).st_size

    def _release(self) -> None:
        if self.is_pinned:
            call("cudaHostUnregister", pointer(self.address))
        if self.size:
            unmap(self.address, self.size)
        self.address, self.size, self.is_pinned = 0, 0, False
