"""Proxies that wait for a trainer, so that a recovery does not wait for Python, libraries or the driver.

They hold no context, because that would take GPU memory from the job.
"""

import contextlib
import itertools
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import _cffi_backend
import msgspec

from mulligan.host import processes
from mulligan.host.binding import Binding
from mulligan.job import debug_switches, device_numbers
from mulligan.protocol import messages, wire

# Isolated, so that nothing in the job's folder or environment can be imported in place of our own modules.
_BOOTSTRAP = "import sys; sys.path[:0] = sys.argv[2:]; from mulligan.{} import main; main()"
_IMPORT_PATHS = (
    Path(__file__).parents[2],
    Path(_cffi_backend.__file__).parent,
    Path(msgspec.__file__).parents[1],
)
_COMMAND = sys.executable, "-I", "-S", "-c"
_READ_EARLY = "LD_", "GLIBC_", "CUDA_", "CUBLAS", "NVIDIA_", "__NV"
_EXIT_SECONDS = 2.0


class Setup(NamedTuple):
    """What a proxy is started with."""

    environment: Mapping[str, str]
    libraries: Mapping[str, str]
    binding: Binding

    def key(self, has_driver: bool) -> object:
        """What cannot be changed once it is loaded. A preload of the user's may have read any variable."""
        read = ("",) if self.environment.get("LD_PRELOAD") else _READ_EARLY
        early = {name: value for name, value in self.environment.items() if name.startswith(read)}
        early.pop(device_numbers.DEVICES, None)
        visible = early.pop(device_numbers.VISIBLE, None)
        return early, self.libraries, (visible, self.binding) if has_driver else None


class Child:
    """A process that runs the `main` of one of our modules, and a socket to it."""

    def __init__(self, module: str, environment: Mapping[str, str], files: Sequence[int] = ()) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            command = [*_COMMAND, _BOOTSTRAP.format(module), str(theirs.fileno()), *map(str, _IMPORT_PATHS)]
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno(), *files]
            )


class Standby(Child):
    def __init__(self, setup: Setup, has_driver: bool = False, mapped: tuple[str, ...] = ()) -> None:
        super().__init__("proxy.main", setup.environment)
        self.key = setup.key(has_driver)
        load = messages.Load(setup.libraries, mapped, setup.binding if has_driver else None)
        self.socket.sendall(wire.frame(load))

    def close(self) -> None:
        self.socket.close()
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck in the driver
            self.process.wait(_EXIT_SECONDS)


class StandbyPool:
    """Has one with the driver started for each different setup. Under torchrun, all ranks have the same."""

    def __init__(self, has_spares: bool) -> None:
        """A rank on a spare sees another list of GPUs, so for that one more is kept with no driver."""
        self._kinds = (True, False) if has_spares else (True,)
        self._standbys: list[Standby] = []
        self._is_due = False
        self._healthy: Sequence[int] = ()

    def take(self, setup: Setup, is_replacement: bool) -> Standby:
        """A new one, if none fits. A first proxy starts the driver itself, as its trainer would have."""
        self._is_due = True
        started = self._pop(setup.key(has_driver=True)) if is_replacement else None
        return started or self._pop(setup.key(has_driver=False)) or Standby(setup)

    def refill(self, working: Iterable[tuple[int, Setup]], healthy: Sequence[int]) -> None:
        """For a moment when no recovery needs the CPU. It is given the ranks' proxies, by pid.

        A GPU that goes or returns changes the list that a new proxy's driver must have read.
        """
        if not self._is_due and healthy == self._healthy:
            return
        self._is_due, self._healthy, wanted = False, healthy, list[Standby]()
        for has_driver, (pid, used) in itertools.product(self._kinds, working):
            setup = used._replace(environment=debug_switches.without_logs(used.environment))
            key = setup.key(has_driver)
            if all(each.key != key for each in wanted):
                with contextlib.suppress(OSError):  # a recovery tries again, and reports it
                    mapped = tuple(sorted(processes.mapped_files(pid, only_code=True)))
                    wanted.append(self._pop(key) or Standby(setup, has_driver, mapped))
        self.close()
        self._standbys = wanted

    def close(self) -> None:
        while self._standbys:
            self._standbys.pop().close()

    def _pop(self, key: object) -> Standby | None:
        for standby in self._standbys:
            if standby.key == key and standby.process.poll() is None:
                self._standbys.remove(standby)
                return standby
        return None
