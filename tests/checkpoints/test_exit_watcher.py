"""How a trainer ended, on a kernel that forgets it as soon as its parent has reaped it."""

import asyncio
import os
import select
import signal
import subprocess
import sys

import pytest

from mulligan.agent.exit_watcher import ExitWatcher
from mulligan.host import processes
from tests.harness.symbols import SHIM

CHILD = "sh -c 'echo $$; read _; {}'"
WAITS = "import subprocess, sys; subprocess.call(sys.argv[1], shell=True, close_fds=False)"
KILLS_A_GROUP = """
import os, subprocess
shell = subprocess.Popen("sleep 600 & echo $!; wait", shell=True, close_fds=False, start_new_session=True)
input()
os.killpg(shell.pid, 9)
"""


@pytest.mark.parametrize(
    ("parent", "status", "sent"),
    [
        (["bash", "-c", CHILD.format("kill -SEGV $$") + "; true"], signal.SIGSEGV, set()),
        (["sh", "-c", CHILD.format("exit 3") + "; true"], 3 << 8, set()),
        ([sys.executable, "-c", WAITS, "exec " + CHILD.format("kill -KILL $$")], signal.SIGKILL, set()),
        (["bash", "-c", "sleep 600 & echo $!; read _; kill $!; wait"], signal.SIGTERM, {signal.SIGTERM}),
        (["bash", "-c", "sleep 600 & echo $!; read _; (kill -9 $!); wait"], signal.SIGKILL, {signal.SIGKILL}),
        ([sys.executable, "-c", KILLS_A_GROUP], None, {signal.SIGKILL}),
    ],
)
def test_its_parent_leaves_the_status_and_owns_up_to_its_signals(tmp_path, monkeypatch, parent, status, sent):
    monkeypatch.setattr(processes, "_GET_INFO", 0)  # no such request before Linux 6.15

    async def watch():
        watcher, ends = ExitWatcher(), []
        environment = {**os.environ, "LD_PRELOAD": str(SHIM), "MULLIGAN_JOB_DIR": str(tmp_path)}
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with subprocess.Popen(
            parent, env=environment, pass_fds=[watcher.theirs], cwd=tmp_path, **pipes
        ) as job:
            watcher.watch(int(job.stdout.readline()), tmp_path / "exits", ends.append)
            job.communicate(b"\n")
        select.select([watcher.ours], [], [])
        watcher.check()
        watcher.close()
        return ends

    (end,) = asyncio.run(watch())
    assert end.launcher_signals == sent
    if status is not None:  # or else its parent has died with it
        assert end.wait_status & ~0x80 == status  # with or without a core file
    assert not os.listdir(tmp_path / "exits")
