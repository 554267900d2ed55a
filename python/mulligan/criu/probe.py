"""The program that tries a CRIU on a process with a connection and a mapped memfd, and prints its version.

Its subject ends with a pipe that it holds. Where it may, it keeps its files in a mount that only it sees, and
then leaves nothing behind, however it dies.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from mulligan.criu import starter
from mulligan.criu.dump import freeze
from mulligan.criu.errors import os_errors
from mulligan.criu.installation import Criu, preparation
from mulligan.criu.restore import restore
from mulligan.criu.rights import Rights
from mulligan.criu.worker import Worker
from mulligan.errors import CriuError
from mulligan.host import processes

_SECONDS = 30
_SUBJECT = """
import ctypes, os, _socket as socket
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
os.ftruncate(file := libc.memfd_create(b"trial", 0), 1)
mapped = libc.mmap(None, ctypes.c_size_t(1), 3, 1, file, ctypes.c_long(0))
server, client = socket.socket(), socket.socket()
server.bind(("127.0.0.1", 0))
server.listen()
client.connect(server.getsockname())
accepted, _ = server._accept()
os.write(1, b".")
if word := os.read(0, 1):
    client.send(word)
    ctypes.memmove(mapped, os.read(accepted, 1), 1)
    os.write(1, os.read(file, 1))
"""


def probe(criu: Criu) -> str:
    if criu.is_root:
        needed = (sys.prefix, __file__, *criu.command)
        tempfile.tempdir = "/tmp" if any(path.startswith("/dev/shm/") for path in needed) else "/dev/shm"
        starter.mount_privately("tmpfs", tempfile.tempdir)
    with tempfile.TemporaryDirectory(prefix="mulligan-trial-") as folder:
        return _try(criu, Path(folder))


def _try(criu: Criu, folder: Path) -> str:
    with contextlib.closing(Worker(criu, ("join", 0))) as worker:
        version = worker.version()

    (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
    command = [sys.executable, "-I", "-S", "-c", _SUBJECT]
    subject = subprocess.Popen(
        command,
        stdin=their_input,
        stdout=their_output,
        stderr=subprocess.DEVNULL,
        preexec_fn=preparation(sys.executable),
    )
    os.close(their_output)
    if not os.read(our_input, 1):
        raise CriuError("there is no loopback network to try it with")
    with freeze(criu, subject.pid, folder, {"0": their_input, "1": our_input}) as frozen:
        frozen.save()
        frozen.kill()
    subject.wait()

    our_input, their_output = os.pipe()
    with restore(criu, folder, {"0": their_input, "1": their_output}, os.getpgrp(), folder, {}) as restored:
        os.close(their_output)
    os.write(our_output, b"!")
    if os.read(our_input, 1) != b"!":
        raise CriuError("a restored process did not work")
    os.waitpid(restored.child, 0)
    return version


def _give_up(*_: object) -> None:
    processes.kill_descendants()
    raise CriuError(f"a trial dump did not finish in {_SECONDS} seconds")


def main(rights: str, pycriu: str, *command: str) -> None:
    processes.adopt_orphans()
    signal.signal(signal.SIGALRM, _give_up)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
    signal.alarm(_SECONDS)
    try:
        with os_errors():
            print(probe(Criu(command, Path(pycriu), Rights[rights])))
    except CriuError as error:
        processes.kill_descendants()
        sys.exit(str(error))
    finally:
        processes.reap_children()


if __name__ == "__main__":
    main(*sys.argv[1:])
