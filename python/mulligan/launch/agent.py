"""The agent's process: runs the job on an event loop, and sees to it that the job ends, whatever happens.

The front and the command are watched from threads, and a deadline covers the ending, so that a stuck event
loop can neither swallow a signal nor keep the job alive.
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import os
import signal
import threading
import time
import traceback
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from mulligan.coordinator.journal import Journal
from mulligan.errors import MulliganError, say
from mulligan.job_folder import JobFolder
from mulligan.launch import gpus, preflight, processes
from mulligan.launch.command import Command
from mulligan.machine import Machine
from mulligan.settings import Settings

if TYPE_CHECKING:
    from mulligan.coordinator.job import Job

ENDING_SECONDS = 20.0
# What the command leaves behind gets this long to go by itself: a `tee` has output to write, and
# multiprocessing's resource tracker has shared memory to remove.
_LINGER_SECONDS = 1.0
_REAP_SECONDS = 1.0
_TERMINAL_SIGNALS = (
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGHUP,
    signal.SIGTSTP,
    signal.SIGTTIN,
    signal.SIGTTOU,
)


class Front(NamedTuple):
    pid: int
    group: int
    pipe: int
    """Two bytes for each signal: its number, and whether the group got it. It ends with the front."""


class Ending(NamedTuple):
    exit_code: int
    reason: str | None = None
    """Why Mulligan stopped the job. None if the command ended by itself."""


class Agent:
    def __init__(self, settings: Settings, folder: JobFolder, log_budget: int | None, front: Front) -> None:
        self._settings = settings
        self._folder = folder
        self._log_budget = log_budget
        self._front = front
        self._environment = dict(os.environ)
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._command = Command(front.group, under_nohup, lambda code: self._end(Ending(code)))
        self._journal: Journal | None = None
        self._summary: dict[str, Any] = {"steps": None, "ranks": []}
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()

        # Guarded by _lock.
        self._lock = threading.Lock()
        self._ending: Ending | None = None
        self._reported = False

    def run(self) -> NoReturn:
        self._detach()
        try:
            settings = self._settings
            with gpus.open_machine(settings.sim_gpus, settings.spare_gpus, self._folder.simulator) as machine:
                self._begin(machine)
                loop = asyncio.new_event_loop()
                asyncio.set_event_loop(loop)
                loop.set_exception_handler(self._on_loop_error)
                # Not asyncio.run, which would wait for every task and executor thread that is left.
                loop.run_until_complete(self._serve(machine))
        except BaseException as error:
            self._fail(error)
        self._exit()

    def _detach(self) -> None:
        processes.adopt_orphans()
        for number in _TERMINAL_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        # A scheduler sends these to every process, and it is for the command to say what they mean. Unlike
        # SIG_IGN, a handler is not inherited by the proxies.
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # gRPC's fork handlers would hold up the start of every proxy.
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        threading.excepthook = lambda failure: self._fail(failure.exc_value or failure.exc_type())
        threading.Thread(target=self._watch_front, name="front", daemon=True).start()
        threading.Thread(target=self._enforce_deadline, name="deadline", daemon=True).start()

    def _begin(self, machine: Machine) -> None:
        in_use = len(gpus.visible_gpus(machine.gpus, self._environment.get("CUDA_VISIBLE_DEVICES")))
        budget = preflight.choose_log_budget(self._log_budget, in_use - len(machine.spares))
        self._settings = dataclasses.replace(self._settings, log_budget=budget)
        try:
            self._folder.begin()
            self._journal = Journal(
                self._folder.journal,
                command=self._settings.command,
                pid=self._front.pid,
                agent_pid=os.getpid(),
                gpus=machine.gpus,
                spares=machine.spares,
                simulated=self._settings.sim_gpus is not None,
            )
        except OSError as error:
            raise MulliganError(
                f"cannot write in {self._folder.path}: {error.strerror}; choose another folder with --job-dir"
            ) from None

    async def _serve(self, machine: Machine) -> None:
        from mulligan.coordinator.job import Job

        assert self._journal is not None
        service = None
        with self._folder.address() as address:
            job = Job(self._settings, machine, self._journal)
            try:
                async with job:
                    earlier = {process.pid for process in processes.descendants()}
                    try:
                        if not (job.stopped.done() or self._ended.done()):
                            self._command.start(self._settings.command, job.environment(self._environment))
                        # Only now, so that gRPC loads while the command does.
                        from mulligan.coordinator.service import Service

                        service = Service(job, self._journal, self._settings.allow_inject)
                        await service.start(address)
                        await self._wait_for_ending(job, earlier)
                    except Exception as error:
                        self._fail(error)
                    finally:
                        if service:
                            service.release_job()
                        # Before the proxies end, or the trainers would report their loss.
                        processes.kill_descendants(spared=earlier | _own_processes(job))
                self._summary = dict(job.summary())
            except Exception as error:
                self._fail(error)
            self._report()
            if service:
                await service.stop()

    async def _wait_for_ending(self, job: "Job", earlier: set[int]) -> None:
        ended = asyncio.wrap_future(self._ended)
        endings: list[asyncio.Future[Any]] = [ended, job.stopped]
        unclaimed: set[int] = set()
        while not (ended.done() or job.stopped.done()):
            await asyncio.wait(endings, timeout=_REAP_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            unclaimed = self._reap_orphans(unclaimed)

        deadline = time.monotonic() + _LINGER_SECONDS
        while not (job.stopped.done() or (self._ending and self._ending.reason)):
            left = processes.descendants(spared=earlier | _own_processes(job))
            if all(process.dead for process in left) or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.01)
        if job.stopped.done():
            self._end(Ending(1, job.stopped.result()))

    def _reap_orphans(self, unclaimed: set[int]) -> set[int]:
        """Reap children that were dead last time too: whoever started them has had time to get the status."""
        dead = processes.dead_children() - {self._command.pid}
        for pid in dead & unclaimed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        return dead - unclaimed

    def _watch_front(self) -> None:
        while message := os.read(self._front.pipe, 2):
            self._command.send(message[0], sent_to_group=bool(message[1]))
        self._end(Ending(128 + signal.SIGKILL, "`mulligan run` was killed, so the job was ended"))

    def _enforce_deadline(self) -> None:
        self._ended.result()
        time.sleep(ENDING_SECONDS)
        say(f"the job did not shut down within {ENDING_SECONDS:g} seconds, so it was killed")
        self._exit()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "exception" in context:
            self._fail(context["exception"])

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, MulliganError):
            self._end(Ending(error.status, str(error)))
        else:
            say("this is a bug in Mulligan:\n" + "".join(traceback.format_exception(error)).rstrip())
            self._end(Ending(1, f"internal error in the agent: {error!r}"))

    def _end(self, ending: Ending) -> None:
        """From any thread. The first reason stands, and it outranks the command's own exit."""
        with self._lock:
            if self._ending is None:
                self._ending = ending
                self._ended.set_result(None)
            elif ending.reason and not self._ending.reason and not self._reported:
                self._ending = ending

    def _report(self) -> int:
        """Tell the user and the journal how the job ended, once. Returns the exit code."""
        with self._lock:
            assert self._ending is not None
            exit_code, reason = self._ending
            if not self._reported:
                self._reported = True
                if self._journal:
                    if reason:
                        self._journal.write("stopped", reason=reason)
                    self._journal.write("finished", **{**self._summary, "exit_code": exit_code})
                    self._journal.close()
                if reason:
                    say(reason)
            return exit_code

    def _exit(self) -> NoReturn:
        exit_code = 1
        try:
            processes.kill_descendants()
            exit_code = self._report()
            processes.reap_children()
            self._folder.tidy()
        finally:
            os._exit(exit_code)


def _own_processes(job: "Job") -> set[int]:
    """The proxies, which are the job's to end."""
    own = {process.pid for process in processes.descendants() if process.group == os.getpgrp()}
    with contextlib.suppress(Exception):  # The job may be ending because it is broken.
        own.update(rank["proxy_pid"] for rank in job.status()["ranks"])
    return own
