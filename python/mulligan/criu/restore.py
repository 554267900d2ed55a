"""A restore, from the checks until the tree runs."""

import contextlib
import fcntl
import itertools
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mulligan.criu import external_fds, files, sockets, tree
from mulligan.criu.aside import Aside
from mulligan.criu.errors import PidTaken, os_errors
from mulligan.criu.images import Images
from mulligan.criu.installation import Installation
from mulligan.criu.manifest import DumpManifest
from mulligan.criu.tcp.reconnect import Reconnection
from mulligan.criu.worker import Worker
from mulligan.host import processes
from mulligan.protocol.routes import Route

# CRIU forks a few helpers of its own, which take the pids after its own.
_ROOM_FOR_CRIU = 64


@dataclass(frozen=True)
class Restored:
    child: int
    """Our child, in the given process group. It is usually the root, and exits when the root does."""
    root: int
    pids: dict[int, int]
    """From each pid as the dumper saw it to the one that we see now."""
    rewound: dict[Path, Path | None]
    """The open files that had changed, and where the bytes that were cut from each are kept."""


@contextlib.contextmanager
def restore(
    criu: Installation,
    folder: Path,
    given: Mapping[str, int],
    group: int,
    aside: Path,
    routes: Mapping[Route, Route],
) -> Iterator[Restored]:
    with contextlib.ExitStack() as stack:
        with os_errors():
            manifest = DumpManifest.of(folder)
            files.check(manifest)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="mulligan-restore-"))
            images = Images(criu.pycriu, folder, Path(scratch))
            inherited = _prepare(images, manifest, folder, given, stack)
            reconnection = Reconnection(images, routes)
            sockets.correct_tcp(images, routes)
            spared = {tree.inode_of(os.fstat(fd)) for fd in given.values()}
            files.put_all_back(manifest, folder, spared, displaced := Aside(aside))
            try:
                attempt = stack.enter_context(_Attempt(criu, images, inherited, group, contain=False))
            except PidTaken:
                attempt = stack.enter_context(_Attempt(criu, images, inherited, group, contain=True))
            reconnection.connect(attempt.pids)
        pids = {seen: attempt.pids[inner] for seen, inner in manifest.pids if inner in attempt.pids}
        yield Restored(attempt.child, attempt.pids[attempt.root], pids, displaced.changed)
        with os_errors():
            reconnection.release()


def _prepare(
    images: Images,
    manifest: DumpManifest,
    folder: Path,
    given: Mapping[str, int],
    stack: contextlib.ExitStack,
) -> dict[str, int]:
    """Edit the images. Returns the descriptors that CRIU has to inherit, by key."""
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


class _Attempt:
    """Creates the processes on entry. On exit they run, unless an exception has them killed."""

    def __init__(
        self, criu: Installation, images: Images, inherited: Mapping[str, int], group: int, contain: bool
    ) -> None:
        self._images = images
        self._inherited = inherited
        self._contain = contain
        self.pids: dict[int, int] = {}
        """From the images' pids to ours."""

        dumped = images.read("pstree")
        self.root: int = dumped[0].pid
        self._dumped = {process.pid for process in dumped}
        used = {
            pid for process in dumped for pid in (process.pid, process.pgid, process.sid, *process.threads)
        }
        if contain:
            starts = itertools.count(2)
            criu_pid = next(pid for pid in starts if used.isdisjoint(range(pid, pid + _ROOM_FOR_CRIU)))
            _rehome(images, 1, criu_pid)
            start: tuple[object, ...] = ("contain", group, criu_pid, self.root)
        else:
            _check_free(self._dumped.union(*(process.threads for process in dumped)), group)
            _rehome(images, os.getsid(0), group)
            start = ("join", group)
        files.remove_ghosts(images)
        self._worker = Worker(criu, start, inherited.values())
        self.child = self._worker.pid if contain else self.root

    def __enter__(self) -> "_Attempt":
        try:
            self._worker.begin(
                "RESTORE",
                images_dir=str(self._images.folder),
                inherit_fd=[{"key": key, "fd": fd} for key, fd in self._inherited.items()],
                rst_sibling=True,
                skip_file_rwx_check=True,
            )
            self._worker.run_until("post-restore")
            made = tree.members(self.child)
            # In a namespace, the first two are the starter and its init.
            self.pids = {tree.own_pid(pid): pid for pid in (made[2:] if self._contain else made)}
        except BaseException:
            self._undo()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._undo()
            return
        try:
            self._worker.go_on()
            self._worker.run_until(None)
        except BaseException:
            self._undo()
            raise
        if self._contain:
            self._worker.disown()
        self._worker.close()

    def _undo(self) -> None:
        if self._contain:
            self._worker.close()  # The namespace ends with a CRIU that fails.
        else:
            with tree.handles(self.pids or self._half_made()) as pidfds:
                self._worker.close()
                tree.kill(pidfds.values())
                tree.reap(pidfds.values())
        files.remove_ghosts(self._images)

    def _half_made(self) -> list[int]:
        """A pid of the dump may instead have gone to a process that another of our threads started."""
        ours = (process.pid for process in processes.descendants() if process.pid in self._dumped)
        return [pid for pid in ours if self._worker.forked(pid)]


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
