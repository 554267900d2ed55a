import ast
import contextlib
import ctypes
import fcntl
import itertools
import os
import select
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from mulligan.criu import tree
from mulligan.criu.dump import freeze
from mulligan.criu.installation import find, preparation
from mulligan.criu.restore import restore
from mulligan.criu.rights import Rights
from mulligan.host import processes

PR_SET_CHILD_SUBREAPER = 36
PATIENCE = 60


def read(fd, size=1 << 16):
    assert select.select([fd], [], [], PATIENCE)[0], "nothing came"
    return os.read(fd, size)


class Job:
    """A puppet, and the part that the agent plays for it."""

    def __init__(self, criu, folder, stack):
        self.criu, self.folder, self.stack = criu, folder, stack
        self.aside = folder / "aside"
        self.child = self.root = None
        self.is_always_contained = criu.rights is Rights.USER_NAMESPACE
        """Whether a restore makes a PID namespace even if the pids are free."""
        self._numbers = itertools.count()
        # Stands for the front, which leads the job's process group.
        self.leader = os.posix_spawnp("sleep", ["sleep", "600"], os.environ, setpgroup=0)
        stack.callback(self._end, self.leader)
        stack.callback(self.crash)

    def keep(self, *fds):
        for fd in fds:
            self.stack.callback(os.close, fd)
        return fds if len(fds) > 1 else fds[0]

    def _connect(self, standard):
        (commands, self._commands), (self._answers, answers) = self.keep(*os.pipe()), self.keep(*os.pipe())
        self.outside = {str(fd): ours for fd, ours in standard.items()} | {"100": commands, "101": answers}

    def start(self, standard=None, environment=None):
        null = self.keep(os.open(os.devnull, os.O_RDWR))
        self._connect({0: null, 1: null, 2: null} | (standard or {}))
        high = {int(fd): fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, 200) for fd, ours in self.outside.items()}
        self.keep(*high.values())

        for_criu = preparation(sys.executable)

        def prepare():
            for fd, ours in high.items():
                os.dup2(ours, fd)
            os.setpgid(0, self.leader)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if for_criu:
                for_criu()

        command = [sys.executable, str(Path(__file__).with_name("puppet.py"))]
        puppet = subprocess.Popen(
            command, env=os.environ | (environment or {}), close_fds=False, preexec_fn=prepare
        )
        self.child = self.root = puppet.pid
        puppet.returncode = 0  # It is for us to reap.
        self.ask(f"os.chdir({str(self.folder)!r})")
        return self

    def tell(self, code):
        os.write(self._commands, f"{textwrap.dedent(code)!r}\n".encode())

    def answer(self):
        return ast.literal_eval(read(self._answers).decode())

    def ask(self, code):
        self.tell(code)
        value = self.answer()
        assert not str(value).startswith("raised "), value
        return value

    def new_folder(self):
        folder = self.folder / f"dump-{next(self._numbers)}"
        folder.mkdir()
        return folder

    def freezing(self, folder):
        return freeze(self.criu, self.root, folder, self.outside)

    @contextlib.contextmanager
    def dumping(self, folder):
        with self.freezing(folder) as frozen:
            frozen.save()
            yield frozen

    def dump(self, kill=False):
        folder = self.new_folder()
        with self.dumping(folder) as frozen:
            if kill:
                frozen.kill()
        if kill:
            assert self.wait() == 128 + signal.SIGKILL
        return folder

    def restoring(self, folder, standard=None, routes=None):
        self._connect(standard or {})
        return restore(self.criu, folder, self.outside, self.leader, self.aside, routes or {})

    def restore(self, folder, standard=None):
        with self.restoring(folder, standard) as restored:
            self.child, self.root = restored.child, restored.root
        return restored

    def wait(self):
        with tree.handles([self.child]) as pidfds:
            assert select.select(list(pidfds.values()), [], [], PATIENCE)[0], "it did not exit"
        child, self.child = self.child, None
        return processes.exit_code(os.waitpid(child, 0)[1])

    def crash(self):
        if self.child:
            self._end(self.child)
            self.child = None

    def step_aside(self):
        """The tree stays alive and keeps its pids."""
        self.stack.callback(self._end, self.child)
        self.child = None

    @staticmethod
    def _end(pid):
        with tree.handles(tree.members(pid)) as pidfds:
            tree.kill(list(pidfds.values())[::-1])
            tree.reap(pidfds.values())


@pytest.fixture(scope="session")
def criu():
    return find()


@contextlib.contextmanager
def new_job(folder, criu=None):
    with contextlib.ExitStack() as stack:
        if os.getsid(0) == 0:  # as the agent does
            os.setsid()
        processes.adopt_orphans()
        stack.callback(ctypes.CDLL(None).prctl, PR_SET_CHILD_SUBREAPER, *[ctypes.c_ulong(0)] * 4)
        yield Job(criu or find(), Path(folder), stack)


@pytest.fixture
def job(criu, tmp_path):
    with new_job(tmp_path, criu) as job:
        yield job


def python(code, *wrapper):
    """Run it in a process of its own, where `new_job()` gives what the fixture does."""
    prelude = "import os, sys; from tests.criu.conftest import new_job, read\n"
    command = [*wrapper, sys.executable, "-c", prelude + textwrap.dedent(code)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, check=False, cwd=Path(__file__).parents[2]
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
