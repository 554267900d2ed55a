"""The agent's process: runs the job on an event loop, and sees to it that the job ends, whatever happens.

The wrapper and the command are watched from threads, and a deadline covers the ending, so that a stuck event
loop can neither swallow a signal nor keep the job alive.
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

from mulligan.errors import MulliganError, Suspended, say
from mulligan.host import processes
from mulligan.job import journal
from mulligan.job.command import Command
from mulligan.job.journal import Journal
from mulligan.job.machine import Machine
from mulligan.job.settings import Settings
from mulligan.job_folder import JobFolder
from mulligan.launch import gpus, preflight

if TYPE_CHECKING:
    from mulligan.checkpoints.store import Choice
    from mulligan.rpc.service import Forwarder, ServedJob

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


class Job(Protocol):
    """What this process runs: a job of one node, one node of a cluster, or a job in user mode."""

    stopped: asyncio.Future[MulliganError]
    """The reason, once the job must end."""
    is_ending: bool
    """Set before the command's processes are killed."""

    @property
    def served(self) -> "ServedJob | Forwarder":
        """What takes an operator's calls."""

    @property
    def may_outlast_command(self) -> bool:
        """Whether to ask `outlasts_command`. For any thread."""

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, *_: object) -> None:
        """Ends the job's own processes."""

    def start(self) -> None:
        """Starts the command, or restores it."""

    def preempt(self, name: str, otherwise: Callable[[], None]) -> None:
        """Suspends the job for a signal. `otherwise` passes the signal on."""

    async def outlasts_command(self, code: int) -> bool:
        """The command has exited. Returns whether it is started again."""

    def status(self) -> dict[str, Any]: ...
    def summary(self) -> Mapping[str, Any]: ...


class Wrapper(NamedTuple):
    pid: int
    group: int
    """The command's process group."""
    apart: bool
    """Whether that is in another session than the wrapper, so that the terminal's signals miss it."""
    pipe: int
    """Two bytes for each signal: its number, and whether the group got it. It ends with the wrapper."""


class Ending(NamedTuple):
    exit_code: int
    reason: str | None = None
    """Why Mulligan stopped the job. None if the command ended by itself."""


class Agent:
    def __init__(
        self,
        settings: Settings,
        folder: JobFolder,
        log_budget: int | None,
        wrapper: Wrapper,
        resumed: "Choice | None",
        secret: bytes,
    ) -> None:
        self._secret = secret
        self._is_resuming = bool(resumed or (settings.cluster and settings.cluster.is_resuming))
        self._settings = settings
        self._resumed = resumed
        self._folder = folder
        self._log_budget = log_budget
        self._wrapper = wrapper
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        # The command must live through a warning that is sent to every process, if it has no use for it.
        self._warnings = {settings.checkpoint_on} & {signal.SIGUSR1, signal.SIGUSR2}
        ignored = {*filter(None, self._warnings), *([signal.SIGHUP] if under_nohup else [])}
        self._command = Command(wrapper.group, ignored, self._on_command_exit)
        self._running: tuple[Job, asyncio.AbstractEventLoop] | None = None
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
            if settings.cluster and settings.sim_gpus is not None:
                os.environ.setdefault("MULLIGAN_SIM_NETWORK", "1")
            with gpus.open_machine(
                settings.sim_gpus, settings.spare_gpus, self._folder.simulator, direct=settings.mode == "user"
            ) as machine:
                if settings.mode != "user":
                    preflight.check_driver()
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
            signal.signal(number, signal.SIG_IGN if number in self._warnings else lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # gRPC's fork handlers would hold up the start of every proxy.
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        threading.excepthook = lambda failure: self._fail(failure.exc_value or failure.exc_type())
        threading.Thread(target=self._watch_wrapper, name="wrapper", daemon=True).start()
        threading.Thread(target=self._enforce_deadline, name="deadline", daemon=True).start()

    def _begin(self, machine: Machine) -> None:
        if self._settings.mode == "transparent":
            budget = preflight.choose_log_budget(self._log_budget)
            self._settings = dataclasses.replace(self._settings, log_budget=budget)
        try:
            self._folder.begin(self._settings.checkpoint_dir, continued=self._is_continuation())
            facts = {
                "job": self._settings.job,
                "mode": self._settings.mode,
                "command": self._settings.command,
                "pid": self._wrapper.pid,
                "agent_pid": os.getpid(),
                "gpus": machine.gpus,
                "spares": machine.spares,
                "simulated": self._settings.sim_gpus is not None,
            }
            if cluster := self._settings.cluster:
                facts |= {"node": cluster.name, "node_rank": cluster.rank, "nodes": cluster.nodes}
            self._journal = Journal(self._folder.journal, **facts)
            if self._is_resuming:
                self._journal.write("resuming", **facts)
        except OSError as error:
            raise MulliganError(
                f"cannot write in {self._folder.path}: {error.strerror}; choose another folder with --job-dir"
            ) from None

    def _is_continuation(self) -> bool:
        entries = (
            journal.read(self._folder.journal) if self._is_resuming and self._folder.journal.exists() else []
        )
        # A node after the first learns the job's name only when it joins.
        names = [entry.get("job") for entry in entries if entry["event"] in ("started", "joined")]
        return self._settings.job in names

    def _build_job(self, machine: Machine, journal: Journal) -> Job:
        """Each kind is imported only if it is used, because a job's start would wait for all three."""
        if self._settings.mode == "user":
            from mulligan.user.agent.job import Job as UserJob

            return UserJob(self._settings, machine, journal, self._command)
        if self._settings.cluster:
            from mulligan.agent.cluster.client import ClusterJob

            return ClusterJob(self._settings, machine, journal, self._command, self._secret)
        from mulligan.launch.single_node import SingleNodeJob

        return SingleNodeJob(self._settings, machine, journal, self._command, self._resumed)

    async def _serve(self, machine: Machine) -> None:
        assert self._journal is not None
        service = None
        self._command.helpers = {process.pid for process in processes.descendants()}
        with self._folder.address() as address:
            job = self._build_job(machine, self._journal)
            try:
                async with job:
                    self._running = job, asyncio.get_running_loop()
                    try:
                        self._start(job, self._journal)
                        # Only now, so that gRPC loads while the command does.
                        from mulligan.rpc.service import Service

                        service = Service(job.served, self._journal, self._settings.allow_inject)
                        await service.start(address)
                        await self._wait_for_ending(job)
                    except Exception as error:
                        self._fail(error)
                    finally:
                        job.is_ending = True
                        if service:
                            service.release_job()
                        # Before the proxies end, or the trainers would report their loss.
                        processes.kill_descendants(spared=self._own_processes(job))
                self._summary = dict(job.summary())
            except Exception as error:
                self._fail(error)
            self._report()
            if service:
                await service.stop()

    def _start(self, job: Job, journal: Journal) -> None:
        if self._settings.metrics and not self._settings.cluster:  # whose coordinator serves them
            from mulligan.rpc import metrics

            metrics.serve(self._settings.metrics, job.status, journal)
        if not (job.stopped.done() or self._ended.done()):
            job.start()

    async def _wait_for_ending(self, job: Job) -> None:
        ended = asyncio.wrap_future(self._ended)
        endings: list[asyncio.Future[Any]] = [ended, job.stopped]
        unclaimed: set[int] = set()
        while not (ended.done() or job.stopped.done()):
            await asyncio.wait(endings, timeout=_REAP_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            unclaimed = self._reap_orphans(unclaimed)

        deadline = time.monotonic() + _LINGER_SECONDS
        while not (job.stopped.done() or (self._ending and self._ending.reason)):
            left = processes.descendants(spared=self._own_processes(job))
            if all(process.dead for process in left) or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.01)
        if job.stopped.done():
            self._fail(job.stopped.result())

    def _own_processes(self, job: Job) -> set[int]:
        """The simulator and the proxies, which are not the command's."""
        own = {*self._command.helpers, *processes.in_our_group()}
        with contextlib.suppress(Exception):  # The job may be ending because it is broken.
            own.update(rank["proxy_pid"] for rank in job.status()["ranks"])
        return own - {self._command.child}

    def _on_command_exit(self, code: int) -> None:
        async def decide(job: Job) -> None:
            try:
                # No code: a rewind has disowned the command since.
                if self._command.exit_code is not None and not await job.outlasts_command(code):
                    self._end(Ending(code))
            except Exception as error:
                self._fail(error)

        if self._running and self._running[0].may_outlast_command and self._command.child:
            asyncio.run_coroutine_threadsafe(decide(self._running[0]), self._running[1])
        else:
            self._end(Ending(code))

    def _reap_orphans(self, unclaimed: set[int]) -> set[int]:
        """Reap children that were dead last time too: whoever started them has had time to get the status."""
        dead = processes.dead_children() - {self._command.child}
        for pid in dead & unclaimed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        return dead - unclaimed

    def _watch_wrapper(self) -> None:
        while message := os.read(self._wrapper.pipe, 2):
            number = message[0]
            if message[1] and self._wrapper.apart:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._wrapper.group, number)
            pass_on = functools.partial(self._command.send, number, sent_to_group=bool(message[1]))
            if self._command.exit_code is not None:  # do not wait for a checkpoint to be written
                self._end(Ending(self._command.exit_code))
            elif number == self._settings.checkpoint_on and self._running:
                job, loop = self._running
                loop.call_soon_threadsafe(job.preempt, signal.Signals(number).name, pass_on)
            elif number == self._settings.checkpoint_on and self._resumed:
                self._fail(Suspended(f"the job stays suspended in {self._resumed.checkpoint.path}"))
            elif number == self._settings.checkpoint_on and self._is_resuming:
                self._fail(Suspended("the job stays suspended"))
            else:
                pass_on()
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
