"""Tells the shim where the job's listeners have moved to. `proxy/shim/redirects.c` reads the file."""

import os
import socket
import struct
import tempfile
from collections.abc import Mapping
from pathlib import Path

from mulligan.criu.errors import os_errors
from mulligan.errors import CriuError
from mulligan.protocol.routes import Endpoint, packed

_NAME = "redirects"
_ENTRY = struct.Struct("!16s16sH")


def redirect(folder: Path, table: Mapping[Endpoint, str]) -> None:
    """From now on, the job in that folder reaches each endpoint's port at the given address instead.

    The table replaces the last one, and a connection is redirected only once. So after a second move, every
    address that the listener has had must lead to the newest.
    """
    try:
        entries = [
            _ENTRY.pack(packed(old.host, socket.AF_INET6), packed(new, socket.AF_INET6), old.port)
            for old, new in table.items()
        ]
    except ValueError as error:
        raise CriuError(f"cannot redirect connections: {error}") from None
    with os_errors():
        if not entries:
            (folder / _NAME).unlink(missing_ok=True)
            return
        with tempfile.TemporaryDirectory(prefix=f".{_NAME}-", dir=folder) as aside:
            Path(aside, _NAME).write_bytes(b"".join(entries))
            os.replace(Path(aside, _NAME), folder / _NAME)
