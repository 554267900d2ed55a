"""Stops a live tree without CRIU, so that the other ends of its connections can move."""

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterator, Mapping

from mulligan.criu import tree
from mulligan.criu.errors import os_errors
from mulligan.criu.tcp.rst_filter import RstFilter
from mulligan.criu.tcp.socket_scan import Network
from mulligan.errors import CriuError
from mulligan.host import linux, processes
from mulligan.protocol.routes import Route, Survey

_STOP_SECONDS = 10.0
_POLL_SECONDS = 0.002


class Standstill:
    def __init__(self, pids: Collection[int], stack: contextlib.ExitStack) -> None:
        ours = _our_files()
        self._descriptors = [held for pid in pids for held in tree.descriptors(pid) if held.inode not in ours]
        self._filters: dict[Route, RstFilter] = {}
        for route, place in Network(self._descriptors).leaving.items():
            self._filters[route] = RstFilter(place)
            stack.callback(_lift, self._filters[route])
        self._now = {route: route for route in self._filters}

    def survey(self) -> Survey:
        with os_errors():
            return Network(self._descriptors).survey()

    def retarget(self, routes: Mapping[Route, Route]) -> None:
        """Gives idle connections new addresses, in their existing sockets. Nothing is sent.

        `routes` may name a connection by its present route, or by the one that it had when the tree stopped.
        """
        firsts = {first: first for first in self._now} | {now: first for first, now in self._now.items()}
        if unknown := routes.keys() - firsts.keys():
            raise CriuError(f"the job has no connection {min(unknown)}")
        for old, new in routes.items():
            if self._now[first := firsts[old]] != new:
                self._filters[first].retarget(self._now[first], new)
                self._now[first] = new


@contextlib.contextmanager
def standstill(root: int) -> Iterator[Standstill]:
    """Stops our descendant `root` and its descendants until the block ends.

    Their connections to other processes still receive and acknowledge, but can neither be reset nor time out.
    """
    with contextlib.ExitStack() as stack:
        with os_errors():
            still = Standstill(_stop(root, stack), stack)
        yield still


def _stop(root: int, stack: contextlib.ExitStack) -> set[int]:
    """Parents first: a parent must not see its child stop, and cannot stop within a vfork."""
    deadline = time.monotonic() + _STOP_SECONDS
    stopped: set[int] = set()
    generation = {root}
    if not any(process.pid == root and not process.dead for process in processes.descendants()):
        raise CriuError(f"process {root} has exited")
    while generation:
        for pid, pidfd in stack.enter_context(tree.handles(generation)).items():
            if processes.has_running_thread(pid):  # A process that was already stopped stays stopped.
                linux.send_signal(pidfd, signal.SIGSTOP)
                stack.callback(linux.send_signal, pidfd, signal.SIGCONT)
        while running := [pid for pid in generation if processes.has_running_thread(pid)]:
            if time.monotonic() > deadline:
                raise CriuError(f"process {running[0]} did not stop within {_STOP_SECONDS:.0f} seconds")
            time.sleep(_POLL_SECONDS)
        stopped |= generation
        generation = {each.pid for each in processes.descendants() if each.parent in stopped} - stopped
    return {pid for pid in stopped if os.path.exists(f"/proc/{pid}")}


def _our_files() -> set[tuple[int, int]]:
    """A socket among these, such as a standard stream, is shared with the agent and is left alone."""
    inodes = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            inodes.add(tree.inode_of(os.fstat(int(name))))
    return inodes


def _lift(rst_filter: RstFilter) -> None:
    with contextlib.suppress(OSError):  # The tree may have been killed.
        rst_filter.lift()
