"""A restore, from the checks until the tree runs."""

import fcntl
import os
import resource
import signal
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from mulligan.criu import external_fds, files, rights, sockets, tree
from mulligan.criu.aside import Aside
from mulligan.criu.errors import PidTaken, os_errors
from mulligan.criu.images import Images
from mulligan.criu.installation import Criu
from mulligan.criu.manifest import DumpManifest, Shared
from mulligan.criu.tcp import streams
from mulligan.criu.tcp.reconnect import Reconnection
from mulligan.criu.tcp.remake import remake
from mulligan.criu.worker import Worker
from mulligan.errors import CriuError
from mulligan.host import linux, processes
from mulligan.protocol.routes import Route

# CRIU forks a few helpers of its own, which take the pids after its own.
_ROOM_FOR_CRIU = 64
# By this much the job's clocks may jump ahead without a timeout's running out.
_HARMLESS_JUMP_NS = 10 * 10**9


class Restored(NamedTuple):
    child: int
    """Our child, in the given process group. It is usually the root, and exits when the root does."""
    root: int
    pids: dict[int, int]
    """From each pid as the dumper saw it to the one that we see now."""
    rewound: dict[Path, Path | None]
    """The open files that had changed, and where the bytes that were cut from each are kept."""


@contextmanager
def restore(
    criu: Criu,
    folder: Path,
    outside: Mapping[str, int],
    group: int,
    aside: Path,
    routes: Mapping[Route, Route],
    token: str = "",
) -> Iterator[Restored]:
    """Restores a dump, which stays as it is, into a process group of our session.

    Within the block the processes exist but have not run. They run when it ends, and are killed if it raises.
    Each descriptor that had a name at the dump is now a duplicate of the one with that name in `outside`, or
    /dev/null. What has to be cut from files is first saved in `aside`.

    `routes` leads from old to new for the connections to other trees, which must have been settled. Within
    the block they neither send nor receive. Their other ends must exist when it ends. Without root, the other
    trees must be restored at the same time, with the same secret `token`.

    If a pid is taken, or CRIU may not choose pids here, the tree gets a PID namespace and a session of its
    own. The child that stands in for it in `group` then passes on the signals that it receives.
    """
    with ExitStack() as stack:
        with os_errors():
            manifest = DumpManifest.of(folder)
            files.check(manifest)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="mulligan-restore-"))
            images = Images(criu.pycriu, folder, Path(scratch))
            if (manifest.connections is None) != criu.is_root:
                taken = "without" if criu.is_root else "with"
                raise CriuError(f"it was taken {taken} root's rights, and must be resumed {taken} them")
            places, remade = _remake_connections(images, manifest, routes, token, stack)
            inherited = _prepare(images, manifest, folder, {**outside, **remade}, places, stack)
            reconnection = Reconnection(images, routes if criu.is_root else {})
            sockets.correct_tcp(images, routes)
            files.put_all_back(manifest, folder, tree.inodes_of(outside.values()), displaced := Aside(aside))
            try:
                in_namespace = _needs_namespace(criu, images, len(remade))
                made = stack.enter_context(_attempt(criu, images, inherited, group, in_namespace))
            except PidTaken as error:
                if obstacle := not criu.is_root and rights.why_no_namespace():
                    raise CriuError(f"{error}, and {obstacle}") from None
                made = stack.enter_context(_attempt(criu, images, inherited, group, in_namespace=True))
            child, root, pids = made
            reconnection.connect(pids)
        renumbered = {seen: pids[inner] for seen, inner in manifest.pids if inner in pids}
        yield Restored(child, pids[root], renumbered, displaced.changed)
        with os_errors():
            reconnection.release()


def _remake_connections(
    images: Images, manifest: DumpManifest, routes: Mapping[Route, Route], token: str, stack: ExitStack
) -> tuple[list[Shared], dict[str, int]]:
    """Returns their places, and by name a socket for each."""
    if manifest.connections is None:
        return [], {}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)  # We hold the sockets of all its processes.
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    made = remake(manifest.connections, routes, sockets.listening_ports(images), token, stack)
    kept = (each for each in manifest.connections if each.route in made)
    places = [Shared(pid, fd, str(each.route)) for each in kept for pid, fd in each.holders]
    return places, {str(route): fd for route, fd in made.items()}


def _prepare(
    images: Images,
    manifest: DumpManifest,
    folder: Path,
    given: Mapping[str, int],
    remade: Collection[Shared],
    stack: ExitStack,
) -> dict[str, int]:
    """Edits the images. Returns the descriptors that CRIU has to inherit, by key."""
    cut, closed = stack.enter_context(sockets.cut_unix(images, manifest.shared))
    inherited = external_fds.exchange(images, [*manifest.shared, *cut, *remade], {**given, **closed})
    sockets.make_folders(images)
    descriptors, paths = stack.enter_context(files.nameless(manifest, folder))
    files.correct(images, {**manifest.paths, **paths})
    inherited |= descriptors
    taken = {0, 1, 2}  # CRIU has standard descriptors of its own, and closes each one that it takes.
    for key, fd in inherited.items():
        if fd in taken:
            inherited[key] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
            stack.callback(os.close, inherited[key])
        taken.add(fd)
    return inherited


def _clocks(images: Images) -> list[int]:
    """The monotonic clock and the boot clock at the dump, in nanoseconds. Old kernels give none."""
    saved = (clock for entry in images.read("timens-0") for clock in (entry.monotonic, entry.boottime))
    return [clock.tv_sec * 10**9 + clock.tv_nsec for clock in saved]


def _needs_namespace(criu: Criu, images: Images, connections: int) -> bool:
    """File capabilities let CRIU choose pids, but not set the clocks or inherit many sockets."""
    if criu.rights is not rights.Rights.FILE_CAPABILITIES:
        return not criu.is_root
    jump = next((time.monotonic_ns() - then for then in _clocks(images)), 0)
    if 0 <= jump <= _HARMLESS_JUMP_NS and connections <= streams.most_inherited():
        return False
    if (obstacle := rights.why_no_namespace()) and jump < 0:  # The job would sleep for as long.
        raise CriuError(f"this machine has been up for less time than the job's had, and {obstacle}")
    return not obstacle


def _keep_credentials(images: Images, threads: Collection[int]) -> None:
    """Only root could give the processes other groups than ours, or drop from their bounding set."""
    for thread in threads:
        with images.edit(f"core-{thread}") as cores:
            # A zombie has none.
            for credentials in (
                each.thread_core.creds for each in cores if each.thread_core.HasField("creds")
            ):
                credentials.ClearField("groups")
                credentials.gid = credentials.egid = credentials.sgid = credentials.fsgid = os.getegid()
                credentials.cap_bnd[:] = [2**32 - 1] * len(credentials.cap_bnd)
    with images.edit("memfd") as inodes:
        for inode in inodes:
            inode.uid, inode.gid = os.geteuid(), os.getegid()


@contextmanager
def _attempt(
    criu: Criu, images: Images, inherited: Mapping[str, int], group: int, in_namespace: bool
) -> Iterator[tuple[int, int, dict[int, int]]]:
    """Makes the processes. Yields our child, the root's pid in the images, and our pid for each of theirs."""
    dumped = images.read("pstree")
    root, leaders = dumped[0].pid, {process.pid for process in dumped}
    threads = leaders.union(*(process.threads for process in dumped))
    if not criu.is_root:
        _keep_credentials(images, threads)
    if in_namespace:
        used = threads.union(*((process.pgid, process.sid) for process in dumped))
        criu_pid = next(pid for pid in count(2) if used.isdisjoint(range(pid, pid + _ROOM_FOR_CRIU)))
        _rehome(images, 1, criu_pid)
        clocks = "" if criu.is_root else ",".join(map(str, _clocks(images)))
        start: tuple[object, ...] = ("contain", group, criu_pid, root, clocks)
    else:
        _check_free(threads, group)
        _rehome(images, os.getsid(0), group)
        start = ("join", group)
    files.remove_ghosts(images)
    worker, pids = Worker(criu, start, inherited.values()), {}
    try:
        keys = [{"key": key, "fd": fd} for key, fd in inherited.items()]
        options = {"inherit_fd": keys, "rst_sibling": True, "skip_file_rwx_check": True}
        options["tcp_close"] = not criu.is_root
        worker.begin("RESTORE", images_dir=str(images.folder), **options)
        # Until the later stage they have CRIU's capabilities, which close their /proc to an ordinary user.
        worker.run_until("post-restore" if criu.is_root else "pre-resume")
        child = worker.pid if in_namespace else root
        made = tree.members(child)
        # In a namespace, the first two are the starter and its init.
        pids = {tree.own_pid(pid): pid for pid in (made[2:] if in_namespace else made)}
        pids = {inner: pid for inner, pid in pids.items() if inner in leaders}  # and not CRIU
        yield child, root, pids
        worker.go_on()
        worker.run_until(None)
    except BaseException:
        # A namespace ends with a CRIU that fails.
        with tree.handles(pids.values() or (() if in_namespace else _half_made(worker, leaders))) as pidfds:
            for pidfd in () if criu.is_root else pidfds.values():  # From its stage, CRIU would let them run.
                linux.send_signal(pidfd, signal.SIGKILL)
            worker.close()
            tree.kill(pidfds.values())
            tree.reap(pidfds.values())
        files.remove_ghosts(images)
        raise
    if in_namespace:
        worker.disown()
    worker.close()


def _half_made(worker: Worker, pids: Collection[int]) -> list[int]:
    """A pid of the dump may instead have gone to a process that another of our threads started."""
    return [each.pid for each in processes.descendants() if each.pid in pids and worker.forked(each.pid)]


def _check_free(pids: Collection[int], group: int) -> None:
    for pid in pids:
        if pid in (group, os.getsid(0)) or os.path.exists(f"/proc/{pid}"):
            raise PidTaken(f"pid {pid} is taken")


def _rehome(images: Images, session: int, group: int) -> None:
    """The root's session and process group become CRIU's own, unless the root made them itself."""
    with images.edit("pstree") as dumped:
        root, old_session, old_group = dumped[0].pid, dumped[0].sid, dumped[0].pgid
        for process in dumped:
            if process.sid == old_session != root:
                process.sid = session
            if process.pgid == old_group != root:
                process.pgid = group
