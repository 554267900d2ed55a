"""One request to a `criu swrk` process, which stops at each stage until it is told to go on."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from mulligan.criu.errors import explain
from mulligan.criu.images import Message, message_class
from mulligan.criu.installation import Criu
from mulligan.errors import CriuError
from mulligan.host import linux
from mulligan.job import build_store

_STARTER = Path(__file__).with_name("starter.py")
_PRELOAD = "mulligan/lib/libmulligan_criu.so"
_LARGEST_REQUEST, _LARGEST_REPLY = 1 << 26, 1 << 16
_COMMON_OPTIONS = {
    "notify_scripts": True,
    "log_to_stderr": True,
    "log_level": 1,
    "shell_job": True,
    "tcp_established": True,
    "file_locks": True,
    # Both ends of every connection that must survive are frozen, so no firewall rule has to hold packets.
    "network_lock": "SKIP",
    # A resumed job belongs in the cgroup of whoever resumes it.
    "manage_cgroups": True,
    "manage_cgroups_mode": "IGNORE",
}


class Worker:
    """If we die, CRIU sees its socket close and undoes what it has begun."""

    def __init__(
        self, criu: Criu, start: Sequence[object], passed: Collection[int] = (), links: str | None = None
    ) -> None:
        """`start` is the mode and arguments for starter.py. CRIU gets `passed` under the same numbers.

        `links` is the folder in which it finds the mapped files that the kernel does not give it.
        """
        self._is_root = criu.is_root
        # No plugins: NVIDIA's would look for GPU state, of which these processes have none.
        environment = {**os.environ, "LD_PRELOAD": "", "CRIU_LIBS_DIR": "/proc"}
        if not criu.is_root:
            environment["LD_PRELOAD"] = str(build_store.root() / _PRELOAD)
            # It would keep its findings about the kernel there, which depend on namespaces.
            environment.pop("XDG_RUNTIME_DIR", None)
        if links:
            environment["MULLIGAN_MAPPED_FILES"] = links
        self._request = message_class(criu.pycriu, "rpc.criu_req")
        self._reply = message_class(criu.pycriu, "rpc.criu_resp")
        with contextlib.ExitStack() as stack:
            # In memory, because a full disk is among the things that it has to report.
            self._log = stack.enter_context(open(linux.memfd_create("criu-log"), "rb"))
            self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            stack.enter_context(self._socket)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LARGEST_REQUEST)
            # CRIU writes only statistics to its work folder, so it gets one in which no file can be made.
            arguments = ["--no-default-config", "--work-dir", "/proc", "swrk", theirs.fileno()]
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", *map(str, (_STARTER, *start, *criu.command, *arguments))],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=(theirs.fileno(), *passed),
                    env=environment,
                    umask=0o077,
                )
            self._resources = stack.pop_all()
        self.pid = self._process.pid

    def version(self) -> str:
        self._send(type="VERSION")
        version = self._receive().version
        parts = (version.major_number, version.minor_number, *filter(None, [version.sublevel]))
        return ".".join(map(str, parts))

    def begin(self, action: str, **options: object) -> None:
        if not self._is_root:
            options["unprivileged"] = True
        self._send(type=action, opts={"images_dir_fd": -1, **_COMMON_OPTIONS, **options})

    def run_until(self, stage: str | None) -> None:
        """Lets CRIU run to that stage, or with None to the end."""
        while (reply := self._receive()).HasField("notify"):
            if reply.notify.script == stage:
                return
            self.go_on()
        if stage is not None:
            raise CriuError(f"this CRIU is too old: it has no {stage} stage")

    def go_on(self, **options: object) -> None:
        self._send(type="NOTIFY", notify_success=True, opts={"images_dir_fd": -1, **options})

    def close(self) -> None:
        """A request that is not finished is undone. Returns when CRIU has exited."""
        with self._resources:
            if self._process.returncode is None:
                self._send(type="NOTIFY", notify_success=False)
                self._socket.shutdown(socket.SHUT_WR)
                self._process.wait()

    def forked(self, pid: int) -> bool:
        """Whether the process is dead or was made by CRIU, whose log it holds until it runs."""
        log = os.fstat(self._log.fileno())
        with contextlib.suppress(OSError):
            links = list(Path(f"/proc/{pid}/fd").iterdir())
            return not links or any(os.path.samestat(link.stat(), log) for link in links)
        return True

    def disown(self) -> None:
        """Leave the process that was started for our caller to reap."""
        self._process.returncode = 0

    def _send(self, **fields: object) -> None:
        with contextlib.suppress(ConnectionError):  # The next reply tells why.
            self._socket.send(self._request(**fields).SerializeToString(), socket.MSG_NOSIGNAL)

    def _receive(self) -> Message:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._socket.recv(_LARGEST_REPLY)
        if data and (reply := self._reply.FromString(data)).success:
            return reply
        log = os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")
        # Messages of the loader or a shell, and not those of CRIU or of its code in the restored processes.
        others = [line for line in log.splitlines() if line and not line.startswith(("Error (", "pie: "))]
        raise explain(log, ": ".join(["CRIU ended without an answer", *others[-1:]]))
