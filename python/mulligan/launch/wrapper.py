"""The process that the user started. It has no threads, so that it can fork, and does as little as it can."""

import contextlib
import os
import signal
import traceback
from typing import TYPE_CHECKING

from mulligan.errors import MulliganError, say
from mulligan.host import processes
from mulligan.job import journal
from mulligan.job.command import FORWARDED_SIGNALS
from mulligan.job.settings import Settings
from mulligan.job_folder import JobFolder

if TYPE_CHECKING:
    from mulligan.checkpoints.store import Choice

_SI_KERNEL = 0x80


def run(settings: Settings, secret: bytes, resumed: "Choice | None" = None) -> int:
    """Runs the job and returns its exit code. Precondition: this process has claimed the job folder."""
    folder = JobFolder(settings.job_dir)
    # A shell makes `> >(tee log)` our child. It is no part of the job, and has output to write after it.
    inherited = {process.pid for process in processes.descendants()}
    processes.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, {*FORWARDED_SIGNALS, signal.SIGCHLD})
    pid, group = os.getpid(), os.getpgrp()
    reader, writer = os.pipe()

    agent = os.fork()
    if agent == 0:
        try:
            os.close(writer)
            # CRIU cannot dump a session that has no leader in sight: init's, or one from outside a container.
            if apart := os.getsid(0) == 0:
                group = processes.start_session()
            else:
                os.setpgid(0, 0)
            from mulligan.launch.agent_process import Agent, Wrapper

            Agent(settings, Wrapper(pid, group, apart, reader), secret, resumed).run()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    os.close(reader)
    os.set_blocking(writer, False)
    status = _forward_signals(agent, writer)
    processes.kill_descendants(spared=inherited)
    processes.reap_children()
    folder.tidy()
    if os.WIFEXITED(status):
        return os.WEXITSTATUS(status)
    reason = f"the agent died ({signal.strsignal(os.WTERMSIG(status))}), so the job was ended"
    say(reason)
    _finish_journal(folder, reason)
    return 1


def _forward_signals(agent: int, pipe: int) -> int:
    """Returns the agent's wait status."""
    while True:
        received = signal.sigwaitinfo({*FORWARDED_SIGNALS, signal.SIGCHLD})
        if received.si_signo == signal.SIGCHLD:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == agent:
                    return child[1]
            continue
        # A terminal signals its whole foreground group, but tells only the session's leader of a hang-up.
        hung_up = received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
        sent_to_group = received.si_code == _SI_KERNEL and not hung_up
        with contextlib.suppress(BrokenPipeError, BlockingIOError):
            os.write(pipe, bytes([received.si_signo, sent_to_group]))


def _finish_journal(folder: JobFolder, reason: str) -> None:
    with contextlib.suppress(OSError, MulliganError):
        entries = journal.last_run(journal.read(folder.journal))
        # The agent may have died before it set an earlier job's journal aside, or after its last entry.
        if entries and entries[0].get("pid") == os.getpid() and entries[-1]["event"] != "finished":
            journal.Journal(folder.journal).finish(1, reason, {})
