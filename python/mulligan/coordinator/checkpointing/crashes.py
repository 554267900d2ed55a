"""Records and judges each trainer's end. A crash is rewound, and all else is left to the launcher."""

import asyncio
import os
import shlex
import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mulligan._native import lib
from mulligan.coordinator.checkpointing.checkpointer import Checkpointer
from mulligan.coordinator.checkpointing.rewinds import Loss, Rewinds
from mulligan.coordinator.state import JobState
from mulligan.errors import say
from mulligan.host.tasks import Tasks
from mulligan.job.command import FORWARDED_SIGNALS
from mulligan.job.history import has_restarted
from mulligan.protocol import orders
from mulligan.protocol.trainer import Trainer, rank_numbers, who

SIGNAL_SECONDS = 2.0
"""A signal that is meant for the whole job reaches all of it within this."""
# In a larger job, ranks that end alike share an entry, because every node's journal gets every entry.
_FEW_TRAINERS, _GATHER_SECONDS = 64, 1.0
_POLL_SECONDS = 0.1
_OUT_OF_MEMORY = " (is the host out of memory?)"


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _has_had_error(trainer: Trainer) -> bool:
    """Whether Mulligan has given its script an error, on which PyTorch may abort."""
    shared = trainer.shared
    return bool(shared.script_error) or any(shared.comms[slot].error for slot in trainer.communicators)


@dataclass(frozen=True)
class _End:
    trainer: Trainer
    step: int
    steps_logged: int
    calls: int
    signal: int = 0
    """The one that has killed it, or its `victim`."""
    victim: str = ""
    """Another process, whose death has made it fail."""
    marker: str = ""
    """A file that it has left for itself, by which it may do otherwise next time."""

    @property
    def detail(self) -> str:
        if self.victim:
            return f"{self.victim} died of {_signal_name(self.signal)}"
        is_killed = self.signal == signal.SIGKILL
        return "its process was killed" if is_killed else f"its process died of {_signal_name(self.signal)}"

    def repeats(self, other: "_End") -> bool:
        """On any rank, since any may be the first. Only calls show where a script with no steps is."""
        is_near = self.calls == other.calls or (self.steps_logged > 0 and self.step == other.step)
        return is_near and (self.signal, self.steps_logged) == (other.signal, other.steps_logged)

    def __str__(self) -> str:
        trainer, when = self.trainer, f"in step {self.step}"
        subject = trainer.name if trainer.is_helper else f"{trainer.name}'s trainer"
        if self.victim:
            return f"{subject} failed {when}, as {self.detail}"
        if not self.signal:
            return f"{subject} exited with status {os.WEXITSTATUS(trainer.wait_status or 0)} {when}"
        verb = "was killed" if self.signal in (signal.SIGKILL, *FORWARDED_SIGNALS) else "crashed"
        return f"{subject} {verb} {when} ({_signal_name(self.signal)})"


class Crashes:
    def __init__(self, job: JobState, rewinds: Rewinds, checkpointer: Checkpointer) -> None:
        self._job, self._ranks, self._journal = job, job.ranks, job.journal
        self._rewinds, self._checkpointer = rewinds, checkpointer
        self._tasks = Tasks()
        self._unwritten: defaultdict[tuple[int, int | None], list[Trainer]] = defaultdict(list)
        """Those that have ended, by their step and their wait status."""
        self._told: set[Trainer] = set()
        self._failed_ranks: set[int] = set()
        """In the launcher's present attempt."""
        self._dead_helpers: dict[tuple[Trainer, int], _End] = {}
        """By their rank, and the steps that it had logged."""
        self._doubtful: _End | None = None
        """It counts as a crash only if the command dies of it: it may be a helper's, or have no status."""
        self._rewound: _End | None = None
        """The last crash that the job went back for."""

    @property
    def is_deciding(self) -> bool:
        return bool(self._tasks)

    async def wait(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def cancel(self) -> None:
        self._tasks.cancel()

    def reset(self) -> None:
        """The job's processes are replaced by those of a checkpoint."""
        self._tasks.cancel()
        self._failed_ranks, self._told, self._dead_helpers, self._doubtful = set(), set(), {}, None

    def end(self) -> None:
        """Those that are left have been killed with the job, unless a checkpoint holds them."""
        self._tasks.cancel()
        if not (self._checkpointer.has_suspended or self._rewinds.is_restoring):
            for trainer in (each for each in self._ranks.without_helpers if each.alive):
                self._unwritten[trainer.shared.iteration, signal.SIGKILL].append(trainer)
        self._write()

    def on_named(self, trainer: Trainer) -> None:
        """As it attaches, and again if it turns out to be a rank only later."""
        is_rank = trainer.alive and not trainer.is_helper
        if is_rank and trainer.rank in self._failed_ranks and not self.is_deciding:
            self._write()
            self._journal.write("restarted", ranks=sorted(self._failed_ranks))
            self.reset()
            self._rewound = None

    def on_all_retired(self) -> None:
        """Whatever comes next counts its steps from 0 again."""
        self._write()
        if not (self.is_deciding or self._doubtful or self._rewinds.is_restoring):
            self._rewound = None

    def on_end(self, trainer: Trainer, ended: orders.Ended, is_expected: bool) -> None:
        """`is_expected` if Mulligan is ending the job."""
        if self._rewinds.is_restoring or self._checkpointer.has_suspended:
            return
        end, status = self._describe(trainer, ended), ended.wait_status
        if status or not trainer.is_helper:
            self._note(end)
        if status == 0 or is_expected:
            return
        peers = [each for each in self._ranks.group_of(trainer) if each is not trainer and not each.is_helper]
        # A launcher kills the other ranks once one has failed.
        is_first = not (any(each.wait_status for each in peers) or (ended.was_told and self._failed_ranks))
        if ended.was_told:
            self._told.add(trainer)
        if status and not trainer.is_helper:
            self._failed_ranks.add(trainer.rank)
        if not is_first:
            return
        if status and not trainer.is_helper:
            self._write()
            self._judge(end, peers)
        elif not ended.was_told and (end.signal or status is None):
            self._doubtful = end
            if end.signal and (rank := trainer.helped):
                self._dead_helpers[rank, rank.shared.iterations_logged] = end

    def on_command_exit(self, code: int) -> None:
        end, self._doubtful, number = self._doubtful, None, code - 128
        is_crash = number in signal.valid_signals() and number not in FORWARDED_SIGNALS
        if end and is_crash and end.signal in (0, number) and not self._rewinds.is_restoring:
            self._on_crash(replace(end, signal=number))

    def passes_on_fault(self, trainer: Trainer) -> bool:
        """A failing group's errors are the script's. To stop the job for them would prevent a restart."""
        group = self._ranks.group_of(trainer)
        is_failing = any(each.wait_status or _has_had_error(each) for each in group)
        if (
            passes := is_failing
            and any(each.unreplayable for each in group)
            and not trainer.shared.script_error
        ):
            say(f"{trainer.name} has a fault while its job is failing, so its script gets an error")
            trainer.node.order(orders.Blame(trainer.number, lib.cudaErrorLaunchFailure))
        return passes

    def _describe(self, trainer: Trainer, ended: orders.Ended) -> _End:
        shared, status = trainer.shared, ended.wait_status or 0
        number, logged = os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0, shared.iterations_logged
        # A kill may find it waiting for its GPU. All else comes of what it does, which may be steps ahead.
        step = shared.iteration if number == signal.SIGKILL else logged
        end = _End(trainer, step, logged, shared.calls, number, marker=ended.marker)
        if status and ended.worker_signal:
            return replace(end, signal=ended.worker_signal, victim="a DataLoader worker")
        if status and not number and (helper := self._dead_helpers.get((trainer, logged))):
            return replace(end, signal=helper.signal, victim=f"its helper process {helper.trainer.pid}")
        return end

    def _judge(self, end: _End, peers: Sequence[Trainer]) -> None:
        trainer = end.trainer
        if trainer in self._told:
            self._on_told(end)
        elif not end.signal or _has_had_error(trainer):
            self._leave(end, ", which is the script's own error (see its output)")
        elif end.signal in FORWARDED_SIGNALS:
            self._tasks.start(self._judge_signal(end, peers))
        elif peers or trainer.shared.steps_logged or trainer.is_the_command or not self._rewinds.is_possible:
            self._on_crash(end)
        else:
            self._doubtful = end
            say(f"{end}; it had not begun to train, so the job goes back only if its command dies of that")

    async def _judge_signal(self, end: _End, peers: Sequence[Trainer]) -> None:
        """Such a signal is meant to end the job if it reaches `mulligan run`, or all ranks from outside."""

        def is_spared(peer: Trainer) -> bool:
            return peer in self._told or peer.wait_status != end.trainer.wait_status

        if peers or end.victim:
            async with self._checkpointer.lock:  # or one could be taken of a job that has failed
                await asyncio.sleep(SIGNAL_SECONDS)
        if not self._was_told and (end.victim or any(map(is_spared, peers))):
            self._on_crash(end)
        else:
            self._on_told(end)

    def _on_crash(self, end: _End) -> None:
        trainer, rewinds, last = end.trainer, self._rewinds, self._rewound
        has_returned = last is not None and end.repeats(last)
        marker = end.marker if has_returned and last and not last.marker else ""
        again = f", as before, but had written {marker}, which it will find there this time" * bool(marker)
        load = orders.Load(crash_step=end.steps_logged, puts_marker_back=bool(marker))
        loss = Loss("trainer", rank_numbers([trainer]), end.step, end.detail, f"{end}{again}", load)
        if has_returned and not marker:
            self._leave(end, ", just as before the rewind, so that is the script's own crash")
        elif rewinds.is_possible and has_restarted(self._journal.entries()):
            self._leave(end, ", and there is no checkpoint to go back to since its launcher restarted it")
            self._checkpointer.save_snapshots(str(end))
        elif rewinds.is_possible:
            self._stop_processes(True)  # at once, before the launcher has seen it
            self._tasks.start(self._go_back(replace(end, marker=marker), loss))
        elif not rewinds.go_back(loss):
            say(f"{end}, and there is no checkpoint to go back to (see --checkpoint-every)")
            self._checkpointer.save_snapshots(str(end))

    async def _go_back(self, end: _End, loss: Loss) -> None:
        """The launcher is killed only once it is known that the checkpoint can take its place."""
        check = asyncio.create_task(self._rewinds.why_not())
        try:
            while not (check.done() or self._was_told):
                await asyncio.wait([check], timeout=_POLL_SECONDS)
        finally:
            check.cancel()
        if self._rewinds.is_restoring:  # for a node that has been lost meanwhile
            return
        if self._was_told:
            self._on_told(end)
        elif reason := check.result():
            self._leave(end, f", and the job cannot be rewound: {reason}")
            self._checkpointer.save_snapshots(str(end), doubts_newest=True)
        else:
            self._rewound = end
            self._rewinds.go_back(loss)
            return
        self._stop_processes(False)

    @property
    def _was_told(self) -> bool:
        return any(node.was_told for node in self._job.nodes.active)

    def _stop_processes(self, is_stopped: bool) -> None:
        for node in self._job.nodes.active:
            node.order(orders.StopCommand(is_stopped))

    def _on_told(self, end: _End) -> None:
        step, folder = self._checkpointer.step, shlex.quote(str(self._job.settings.job_dir))
        advice = f"; `mulligan resume --job-dir {folder}` continues from step {step}"
        say(f"{end}, as it was told to end{advice * (step is not None)}")

    def _leave(self, end: _End, why: str) -> None:
        why += _OUT_OF_MEMORY * (end.signal == signal.SIGKILL)
        say(
            "; ".join(
                filter(None, (f"{end}{why}", "it is left to the launcher", self._checkpointer.whereabouts))
            )
        )

    def _note(self, end: _End) -> None:
        is_first = not self._unwritten
        self._unwritten[end.step, end.trainer.wait_status].append(end.trainer)
        if len(self._ranks) <= _FEW_TRAINERS:
            self._write()
        elif is_first:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._write)

    def _write(self) -> None:
        for (step, status), trainers in self._unwritten.items():
            code = None if status is None else os.waitstatus_to_exitcode(status)
            how = {"signal": -code} if code and code < 0 else {"exit_code": code}
            self._journal.write("exited", **who(*trainers), step=step, **how)
        self._unwritten.clear()
