"""The services' end of the sockets that `simulator/services.c` opens."""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("3i")


def accept(listener: socket.socket) -> socket.socket:
    """The next connection of this user's. An abstract socket has no permissions to keep others out."""
    while True:
        connection, _ = listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
            return connection
        connection.close()


def receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = connection.recv(size - len(data), socket.MSG_WAITALL)
        if not more:
            raise EOFError
        data += more
    return data


def receive_file(connection: socket.socket) -> int:
    _, files, _, _ = socket.recv_fds(connection, 1, 1)
    if not files:
        raise EOFError
    return files[0]
