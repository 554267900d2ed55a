"""Sees to it that a rank never waits in vain, or in silence, for the members of a new communicator.

NCCL's unique id is good for one communicator, and only while its maker lives. To Mulligan it is just a name,
so those rules are kept here, and in the shim.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mulligan._native import lib
from mulligan.coordinator.rendezvous import Rendezvous
from mulligan.coordinator.state import JobState
from mulligan.errors import say
from mulligan.job.history import format_ranks
from mulligan.protocol.messages import Join, Joined
from mulligan.protocol.trainer import Trainer, who

_REFUSED = Joined("", 0, 0, b"", is_refused=True)
_STALE = "was given a stale NCCL id (a launcher's store may keep one from an earlier attempt)"


@dataclass
class _Wait:
    since: float
    is_reported: bool = False


class Joins:
    def __init__(self, job: JobState) -> None:
        self._job, self._ranks = job, job.ranks
        self.rendezvous = Rendezvous()
        self._holders: dict[tuple[str, int], Trainer] = {}
        """By a communicator's name, and a rank in it."""
        self._spent: set[str] = set()
        """The names of communicators that a member has left for good."""
        self._retired: set[int] = set()
        """Ranks of the launcher's present attempt."""
        self._waits: dict[str, _Wait] = {}

    def reset(self) -> None:
        """After a rewind, ids are used again."""
        self._holders, self._spent, self._retired = {}, set(), set()

    def retire(self, trainer: Trainer) -> None:
        for join in trainer.communicators.values():
            self._holders.pop((join.name, join.rank), None)
            self._spent.add(join.name)
        if all(each.is_helper or each is trainer for each in self._ranks):
            self._retired.clear()
        elif not trainer.is_helper:
            self._retired.add(trainer.rank)

    def admits(self, trainer: Trainer, slot: int, join: Join) -> bool:
        """To one of the script's communicators. If not, the trainer has been told."""
        known, seat = trainer.communicators.get(slot), (join.name, join.rank)
        if (known and known.name == join.name) or not (join.name in self._spent or seat in self._holders):
            self._holders[seat] = trainer
            return True
        self._refuse([trainer], f"{trainer.name} {_STALE}")
        return False

    def add(self, trainer: Trainer, join: Join) -> None:
        for number, joined in self.rendezvous.join(trainer.number, join).items():
            self._waits.pop(join.name, None)
            self._ranks[number].send(joined)

    def review(self, is_spared: Callable[[Sequence[Trainer]], bool]) -> None:
        """`is_spared` if the wait does not count, as in a recovery, which has deadlines of its own."""
        pending, now = self.rendezvous.pending, time.monotonic()
        self._waits = {name: self._waits.get(name) or _Wait(now) for name in pending}
        for name, wait in self._waits.items():
            waiting = [self._ranks[number] for number in pending[name]]
            if is_spared(waiting):
                wait.since = now
            elif any(each.alive for each in waiting):
                self._review(waiting, pending[name], wait, now - wait.since)

    def _review(self, waiting: list[Trainer], joins: Mapping[int, Join], wait: _Wait, waited: float) -> None:
        first = min(waiting, key=lambda each: each.rank)
        join = joins[first.number]
        slots = first.communicators.items() if join.split else ()
        parent = next((slot for slot, each in slots if each.name == join.name.rpartition("/")[0]), None)
        slot = join.slot if parent is None else parent
        timeout = (0 if slot is None else first.shared.comms[slot].timeout_ms / 1000) or lib.MG_SETUP_SECONDS
        if waited < min(self._job.stalls.hang_timeout, timeout):
            return
        absent = set(range(join.size)) - {each.rank for each in joins.values()}
        noun, exited = "member", set[int]()
        if parent is not None:  # then all are known
            members = [self._holders.get((first.communicators[parent].name, rank)) for rank in absent]
            if all(members):
                noun, absent = "rank", {each.rank for each in members if each}
                exited = {each.rank for each in members if each and not each.alive}
        elif join.size == first.world_size and all(joins[each.number].rank == each.rank for each in waiting):
            ranks = self._ranks.without_helpers
            noun, exited = "rank", absent & (self._retired | {each.rank for each in ranks})
            exited -= {each.rank for each in ranks if each.alive}
        text = (
            f"{first.name} has waited {waited:.0f} s for {noun}{'s' * (len(absent) > 1)}"
            f" {format_ranks(absent)} to join a new communicator of {join.size}"
        )
        if exited:
            text += f", and {'that has' if len(absent) == 1 else f'{format_ranks(exited)} of them'} exited"
        # NCCL itself would wait for good, so a rank that is only slow gets longer than the script's timeout.
        limit = timeout if exited else max(timeout, lib.MG_SETUP_SECONDS)
        if waited >= limit:
            self.rendezvous.withdraw(set(joins))
            self._spent.add(join.name)
            self._refuse(waiting, text)
        elif not wait.is_reported:
            wait.is_reported = True
            say(f"{text}; it gets NCCL's error after {limit:g} s")
            self._job.journal.write("waiting", **who(*waiting), reason=text)

    def _refuse(self, trainers: Sequence[Trainer], why: str) -> None:
        say(f"{why}, so it gets NCCL's error. This is no fault of a GPU's.")
        self._job.journal.write("timeout", **who(*trainers), reason=why)
        for trainer in trainers:
            trainer.send(_REFUSED)
