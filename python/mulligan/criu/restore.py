"""A restore, from the checks until the tree runs."""

import fcntl
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from mulligan.criu import external_fds, files, sockets, tree
from mulligan.criu.aside import Aside
from mulligan.criu.errors import PidTaken, os_errors
from mulligan.criu.images import Images
from mulligan.criu.installation import Criu
from mulligan.criu.manifest import DumpManifest
from mulligan.criu.tcp.reconnect import Reconnection
from mulligan.criu.worker import Worker
from mulligan.host import processes
from mulligan.protocol.routes import Route

# CRIU forks a few helpers of its own, which take the pids after its own.
_ROOM_FOR_CRIU = 64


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
) -> Iterator[Restored]:
    """Restores a dump, which stays as it is, into a process group of our session.

    Within the block the processes exist but have not run. They run when it ends, and are killed if it raises.
    Each descriptor that had a name at the dump is now a duplicate of the one with that name in `outside`, or
    /dev/null. What has to be cut from files is first saved in `aside`.

    `routes` leads from old to new for the connections to other trees, which must have been settled. Within
    the block they neither send nor receive. Their other ends must exist when it ends.

    If a pid is taken, the tree gets a PID namespace and a session of its own. The child that stands in for it
    in `group` then passes on the signals that it receives.
    """
    with ExitStack() as stack:
        with os_errors():
            manifest = DumpManifest.of(folder)
            files.check(manifest)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="mulligan-restore-"))
            images = Images(criu.pycriu, folder, Path(scratch))
            inherited = _prepare(images, manifest, folder, outside, stack)
            reconnection = Reconnection(images, routes)
            sockets.correct_tcp(images, routes)
            files.put_all_back(manifest, folder, tree.inodes_of(outside.values()), displaced := Aside(aside))
            try:
                made = stack.enter_context(_attempt(criu, images, inherited, group, in_namespace=False))
            except PidTaken:
                made = stack.enter_context(_attempt(criu, images, inherited, group, in_namespace=True))
            child, root, pids = made
            reconnection.connect(pids)
        renumbered = {seen: pids[inner] for seen, inner in manifest.pids if inner in pids}
        yield Restored(child, pids[root], renumbered, displaced.changed)
        with os_errors():
            reconnection.release()


def _prepare(
    images: Images, manifest: DumpManifest, folder: Path, given: Mapping[str, int], stack: ExitStack
) -> dict[str, int]:
    """Edits the images. Returns the descriptors that CRIU has to inherit, by key."""
    cut, closed = stack.enter_context(sockets.cut_unix(images, manifest.shared))
    inherited = external_fds.exchange(images, [*manifest.shared, *cut], {**given, **closed})
    sockets.make_folders(images)
    files.correct(images, manifest)
    inherited |= stack.enter_context(files.nameless(manifest, folder))
    for key, fd in inherited.items():
        # CRIU closes each one that it takes, and has standard descriptors of its own.
        inherited[key] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
        stack.callback(os.close, inherited[key])
    return inherited


@contextmanager
def _attempt(
    criu: Criu, images: Images, inherited: Mapping[str, int], group: int, in_namespace: bool
) -> Iterator[tuple[int, int, dict[int, int]]]:
    """Makes the processes. Yields our child, the root's pid in the images, and our pid for each of theirs."""
    dumped = images.read("pstree")
    root, leaders = dumped[0].pid, {process.pid for process in dumped}
    threads = leaders.union(*(process.threads for process in dumped))
    if in_namespace:
        used = threads.union(*((process.pgid, process.sid) for process in dumped))
        criu_pid = next(pid for pid in count(2) if used.isdisjoint(range(pid, pid + _ROOM_FOR_CRIU)))
        _rehome(images, 1, criu_pid)
        start: tuple[object, ...] = ("contain", group, criu_pid, root)
    else:
        _check_free(threads, group)
        _rehome(images, os.getsid(0), group)
        start = ("join", group)
    files.remove_ghosts(images)
    worker, pids = Worker(criu, start, inherited.values()), {}
    try:
        keys = [{"key": key, "fd": fd} for key, fd in inherited.items()]
        options = {"inherit_fd": keys, "rst_sibling": True, "skip_file_rwx_check": True}
        worker.begin("RESTORE", images_dir=str(images.folder), **options)
        worker.run_until("post-restore")
        child = worker.pid if in_namespace else root
        made = tree.members(child)
        # In a namespace, the first two are the starter and its init.
        pids = {tree.own_pid(pid): pid for pid in (made[2:] if in_namespace else made)}
        yield child, root, pids
        worker.go_on()
        worker.run_until(None)
    except BaseException:
        # A namespace ends with a CRIU that fails.
        with tree.handles(() if in_namespace else pids or _half_made(worker, leaders)) as pidfds:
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
