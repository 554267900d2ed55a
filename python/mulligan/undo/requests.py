"""Answers the job's processes, which wait here before they change a file. See proxy/shim/changes.c."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from mulligan.criu.tree import Held
from mulligan.host import linux

_NAME = "files.sock"
_REQUEST = "/memfd:mulligan-change"


def _parse(data: bytes) -> Sequence[str] | None:
    """None unless its process has finished writing it."""
    words = os.fsdecode(data).split("\0")[:-1]
    return words if words and len(words) >= (3 if words[0] in "mlx" else 2) else None


def under_way(descriptors: Iterable[Held]) -> Iterator[Sequence[str]]:
    """The requests of stopped processes, which may have had their reply and not yet made their change."""
    for held in descriptors:
        if held.path == _REQUEST and (request := _parse(Path(held.link).read_bytes())):
            yield request


class RequestServer:
    def __init__(self, folder: Path, prepare: Callable[[Sequence[str], int], bool]) -> None:
        """`prepare` gets a request and the pipe for its reply. Unless it returns true, there is no reply."""
        self._path, self._prepare = folder / _NAME, prepare
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._remove_file = linux.bind_unix(self._socket, self._path)
        self._is_closed = False
        threading.Thread(target=self._serve, name="undo", daemon=True).start()

    def report_reads_since(self, since: int) -> None:
        """Has the shim report every read of a file that has changed since that time."""
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._path, ns=(since, since))

    def close(self) -> None:
        self._is_closed = True
        self._remove_file()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def _serve(self) -> None:
        with self._socket:
            while not self._is_closed:
                _, passed, _, _ = socket.recv_fds(self._socket, 1, 2)
                with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
                    for descriptor in passed:
                        stack.callback(os.close, descriptor)
                    if len(passed) == 2:
                        request = _parse(os.pread(passed[0], os.fstat(passed[0]).st_size, 0))
                        if not request or self._prepare(request, passed[1]):
                            os.write(passed[1], b"\0")
                        else:
                            os.dup(passed[1])  # its process waits for as long as this is open
