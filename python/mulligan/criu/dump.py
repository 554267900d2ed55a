"""One dump, from stopping the process tree until it continues or is killed."""

import contextlib
import os
import signal
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from mulligan.criu import external_fds, files, sockets, tree
from mulligan.criu.errors import os_errors
from mulligan.criu.installation import Installation
from mulligan.criu.manifest import DumpManifest, SavedFile, Shared
from mulligan.criu.tcp.socket_scan import Network
from mulligan.criu.worker import Worker
from mulligan.errors import CriuError
from mulligan.host import linux
from mulligan.protocol.routes import Survey

# Memory devices such as /dev/null, terminals, and pseudo-terminals.
_DUMPABLE_MAJORS = {1, 4, 5, *range(136, 144)}


class FrozenTree:
    """A process tree that CRIU has stopped."""

    def __init__(
        self, worker: Worker, root: int, pidfds: Mapping[int, int], folder: Path, shared: Mapping[str, int]
    ) -> None:
        self._worker = worker
        self._root = root
        self._pidfds = pidfds
        self._folder = folder
        self._saved = self._killed = False
        self.pids = set(pidfds)

        inner = {pid: tree.own_pid(pid) for pid in pidfds}
        self._manifest = manifest = DumpManifest(pids=list(inner.items()))
        descriptors = [held for pid in pidfds for held in tree.descriptors(pid)]
        self.held = own = [held for pid in pidfds for held in tree.mappings(pid)]
        externals = set()
        for held in descriptors:
            if (name := external_fds.name_of(held, shared)) is None:
                own.append(held)
            else:
                assert held.fd is not None
                manifest.shared.append(Shared(inner[held.pid], held.fd, name))
                externals.add(external_fds.external(held, shared[name]))
                manifest.paths[held.key] = held.path  # In case the tree has also opened the same file itself.
        for held in own:
            _refuse_undumpable(held)
        self._copier = files.FileCopier(
            [*own, *files.in_transit(inner.values())],
            {tree.inode_of(os.fstat(fd)) for fd in shared.values()},
            manifest,
        )
        self._live = sockets.Live(descriptors)
        self._externals = sorted({*externals, *self._copier.externals(), *self._live.externals})

    def survey(self) -> Survey:
        """Accurate only for connections whose other end is stopped too."""
        with os_errors():
            return Network(self.held).survey()

    @property
    def written(self) -> list[SavedFile]:
        """The files that it has open for writing, once it is saved."""
        return self._manifest.written

    def save(self, began: int = 0) -> None:
        """Writes the dump. After a CriuError the folder is empty, and the tree is running.

        Large files that nobody has written since `began` are not copied.
        """
        if self._saved:
            return
        try:
            with os_errors():
                self._worker.go_on(external=self._externals)
                try:
                    self._worker.run_until("post-dump")
                finally:
                    self._live.end_repair()
                self._copier.save(self._folder, began)
                self._manifest.complete(self._folder)
        except CriuError:
            self._worker.close()
            _discard(self._folder)
            raise
        self._saved = True

    def kill(self) -> None:
        """Returns when all are dead. The root is left for its parent to reap. No TCP peer is told."""
        if self._killed:
            return
        self._killed = True
        with contextlib.suppress(OSError):  # Something else has killed them.
            Network(self.held).silence()
        if self._saved:
            # CRIU kills them when it finishes. In a PID namespace it dies with them, and cannot say so.
            with contextlib.suppress(CriuError):
                self._worker.go_on()
                self._worker.run_until(None)
        else:
            for pidfd in self._pidfds.values():
                linux.send_signal(pidfd, signal.SIGKILL)
        self._worker.close()  # It holds their sockets.
        tree.kill(self._pidfds.values())
        tree.reap(pidfd for pid, pidfd in self._pidfds.items() if pid != self._root)


@contextlib.contextmanager
def freeze(criu: Installation, root: int, folder: Path, shared: Mapping[str, int]) -> Iterator[FrozenTree]:
    with contextlib.ExitStack() as stack:
        try:
            with os_errors():
                frozen = _freeze(criu, root, folder, shared, stack)
        except CriuError:
            stack.close()
            _discard(folder)
            raise
        yield frozen


def _discard(folder: Path) -> None:
    with contextlib.suppress(OSError):  # It may be what fills the disk.
        for file in folder.iterdir():
            if file.suffix == ".img" or file.name.startswith(("file-", "tree.")):
                file.unlink()


def _freeze(
    criu: Installation, root: int, folder: Path, shared: Mapping[str, int], stack: contextlib.ExitStack
) -> FrozenTree:
    try:
        inner_root = tree.own_pid(root)
        os.readlink(f"/proc/{root}/cwd")  # A zombie has none.
        contained = os.readlink(f"/proc/{root}/ns/pid") != os.readlink("/proc/self/ns/pid")
    except (FileNotFoundError, ProcessLookupError):
        raise CriuError(f"process {root} has exited") from None
    folder_fd = os.open(folder, os.O_DIRECTORY)  # Its path may mean nothing in the tree's mount namespace.
    stack.callback(os.close, folder_fd)
    worker = Worker(criu, ("enter", root) if contained else ("join", 0), [folder_fd])
    stack.callback(worker.close)
    worker.begin(
        "DUMP", pid=inner_root, images_dir=f"/proc/self/fd/{folder_fd}", ghost_limit=2 * files.LARGEST_GHOST
    )

    worker.run_until("query-ext-files")  # The tree is frozen, and nothing of it has been read.
    return FrozenTree(worker, root, stack.enter_context(tree.handles(tree.members(root))), folder, shared)


def _refuse_undumpable(held: tree.Held) -> None:
    """CRIU would refuse these too, but without naming the file."""
    device = stat.S_ISCHR(held.status.st_mode) and os.major(held.status.st_rdev) not in _DUMPABLE_MAJORS
    if device or held.target in ("anon_inode:[io_uring]", "anon_inode:[perf_event]"):
        raise CriuError(f"process {held.pid} uses {held.target}, which CRIU cannot save")
