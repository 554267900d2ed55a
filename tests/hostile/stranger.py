"""What another user can do with a job's files and sockets. `as_stranger` tries it as that user."""

import contextlib
import json
import os
import socket
import subprocess
import sys

STRANGER = 54321


def as_stranger(work, *arguments):
    """Not in a fork: one that meets gRPC as it shuts down can leave the parent's next call hanging."""
    request = json.dumps([work.__name__, arguments], default=str)
    return json.loads(subprocess.check_output([sys.executable, "-I", __file__], input=request, text=True))


def reachable(paths):
    """Those that can be read, written to or connected to."""
    return [path for path in paths if os.access(path, os.R_OK) or os.access(path, os.W_OK)]


def is_heard(address, text, timeout):
    """False if the other end hangs up. It must be able to connect."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        connection.connect(address)
        with contextlib.suppress(ConnectionError):
            connection.sendall(text.encode())
            return bool(connection.recv(1))
    return False


if __name__ == "__main__":
    name, arguments = json.load(sys.stdin)
    os.setgroups([])
    os.setgid(STRANGER)
    os.setuid(STRANGER)
    json.dump(globals()[name](*arguments), sys.stdout)
