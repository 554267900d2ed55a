"""Names the ranks that are stuck on their hosts, with their Python stacks and their workers'.

It only tells. No recovery could cure such a stall, and it may yet end by itself.
"""

import asyncio
import contextlib
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mulligan.coordinator.nodes import ask_each
from mulligan.coordinator.ranks import Group
from mulligan.coordinator.roles import has_peers
from mulligan.coordinator.steps.stalls import awaited_by, own_timeout
from mulligan.errors import MulliganError, say
from mulligan.host.tasks import Tasks
from mulligan.job.history import format_ranks
from mulligan.protocol import orders
from mulligan.protocol.trainer import Trainer, owes_progress, rank_numbers

_SHORTEST_PATIENCE, _LONGEST_PATIENCE = 5.0, 1800.0
_MEASURED_SHARE = 0.1  # of the patience
_SHORTEST_MEASURE, _ANSWER_SECONDS = 1.0, 10.0
_MOST_ASKED, _MOST_SHOWN = 64, 4


@dataclass
class _Standstill:
    """Of a group in which nobody logs a call, and no device finishes one."""

    position: int
    since: float
    next_look: float
    named: str = ""
    """The ranks that the user has been told of."""


class HostStalls:
    def __init__(self, hang_timeout: float, note: Callable[..., None]) -> None:
        self._note, self._tasks = note, Tasks()
        self._first_patience = self._patience = max(hang_timeout, _SHORTEST_PATIENCE)
        """It grows when a stall ends by itself, as it may in every epoch."""
        self._standstills: dict[Trainer, _Standstill] = {}
        self._last_words: dict[Trainer, asyncio.Task[None]] = {}

    def cancel(self) -> None:
        self._tasks.cancel()

    def reset(self, trainer: Trainer) -> None:
        self._standstills.pop(trainer, None)
        self._last_words.pop(trainer, None)

    def review(self, groups: Sequence[Group], now: float) -> None:
        """Is given all that are not recovering."""
        together = {group[0]: group for group in _waiting_together(groups)}
        self._standstills = {key: each for key, each in self._standstills.items() if key in together}
        for group in together.values():
            self._review(group, now)

    def _review(self, group: Group, now: float) -> None:
        position = sum(member.shared.tail + member.shared.finished for member in group)
        still = self._standstills.get(group[0])
        if still is None or still.position != position:
            if still and still.named:
                say(f"{still.named} went on after {now - still.since:.0f} s")
                self._patience = max(self._patience, min(2 * (now - still.since), _LONGEST_PATIENCE))
            self._standstills[group[0]] = _Standstill(position, now, now + self._first_patience)
        elif now > still.next_look and not still.named:
            still.next_look = now + self._first_patience
            self._look(group, still, now - still.since)

    def has_shown(self, stuck: Sequence[Trainer], waiting: Sequence[Trainer], seconds: float) -> bool:
        """Before a timeout ends the job, and their stacks with it. The first call has them fetched."""
        if stuck[0] not in self._last_words:
            self._last_words[stuck[0]] = self._tasks.start(self._show(stuck, waiting, seconds))
        return self._last_words[stuck[0]].done()

    def _look(self, group: Group, still: _Standstill, seconds: float) -> None:
        waiting = [m for m in group if owes_progress(m) or m.shared.dispatched < m.shared.tail]
        stuck = awaited_by(waiting, group) if waiting else [member for member in group if member.alive]
        timeout = min(filter(None, map(own_timeout, waiting)), default=math.inf)
        is_urgent = seconds > timeout / 2
        if rank_numbers(stuck) and (is_urgent or seconds > self._patience):
            self._tasks.start(self._warn(group[0], still, stuck, waiting, seconds, is_urgent))

    async def _warn(
        self,
        key: Trainer,
        still: _Standstill,
        stuck: Sequence[Trainer],
        waiting: Sequence[Trainer],
        seconds: float,
        is_urgent: bool,
    ) -> None:
        """A host that is at work may be compiling or evaluating, and is left alone while there is time."""
        measured = max(_MEASURED_SHARE * self._first_patience, _SHORTEST_MEASURE)
        with contextlib.suppress(MulliganError):  # one has exited
            found = await ask_each((each.node, orders.MeasureHost(each.number, measured)) for each in stuck)
            is_stuck = is_urgent or not any(each.is_working for each in found)
            if is_stuck and self._standstills.get(key) is still and not still.named:
                still.named = _named(stuck)
                await self._show(stuck, waiting, seconds + measured)

    async def _show(self, stuck: Sequence[Trainer], waiting: Sequence[Trainer], seconds: float) -> None:
        asked = sorted(stuck, key=lambda each: each.rank)[:_MOST_ASKED]
        step = min(each.shared.iteration for each in asked)
        answers = await asyncio.gather(*map(_stacks_of, asked))
        stacks = _alike_together(dict(zip(asked, answers, strict=True)))
        ranks, others = rank_numbers(stuck), rank_numbers(waiting)
        self._note(
            "host_stall", ranks=ranks, step=step, seconds=round(seconds, 1), waiting=others, stacks=stacks
        )
        subject = (
            f"{_named(stuck)} {'are stuck on their hosts' if len(stuck) > 1 else 'is stuck on its host'}"
        )
        wait = f", and {_named(waiting)} {'wait' if len(waiting) > 1 else 'waits'}" if waiting else ""
        lines = [f"{subject} in step {step}{wait}, for {seconds:.0f} s now. The latest calls come first:"]
        for each in stacks:
            pids, is_own = ", ".join(map(str, each["pids"])), each["is_trainer"]
            whose = f"rank{'s' * (len(each['ranks']) > 1)} {format_ranks(each['ranks'])}"
            what = whose if is_own else f"{each['name']!r}, started by {whose}"
            lines.append(
                f"  {what} (pid {pids}), {each['state']}{':' if each['stack'] else '; no Python stack'}"
            )
            lines += textwrap.indent(each["stack"], "    ").splitlines()
        say("\n".join(lines))


def _waiting_together(groups: Sequence[Group]) -> list[Group]:
    """Ranks that no communicator links may wait for each other on their hosts, as while one prepares data."""
    linked, unlinked = [], Group()
    for group in groups:
        first = group[0]
        if (first.world_size or 1) > 1 and not (first.is_helper or has_peers(first)):
            unlinked += group
        else:
            linked.append(group)
    return [*linked, unlinked] if unlinked else linked


def _named(trainers: Sequence[Trainer]) -> str:
    return trainers[0].name if len(trainers) == 1 else f"ranks {format_ranks(rank_numbers(trainers))}"


async def _stacks_of(trainer: Trainer) -> Sequence[orders.ProcessStack]:
    try:
        asked = trainer.node.ask(orders.ReadStacks(trainer.number))
        return (await asyncio.wait_for(asked, _ANSWER_SECONDS)).processes
    except (MulliganError, asyncio.TimeoutError):
        return ()


def _alike_together(found: dict[Trainer, Sequence[orders.ProcessStack]]) -> list[dict[str, Any]]:
    """Of ranks that are stuck in many places, the rarest: the others probably wait for those."""
    by_place: defaultdict[str, list[Trainer]] = defaultdict(list)
    for trainer, family in found.items():
        by_place[family[0].stack if family else ""].append(trainer)
    entries = []
    for trainers in sorted(by_place.values(), key=len)[:_MOST_SHOWN]:
        alike: defaultdict[tuple[bool, str, str, str], list[tuple[int, int]]] = defaultdict(list)
        for trainer in trainers:
            for each in found[trainer]:
                alike[each.pid == trainer.pid, each.name, each.state, each.stack].append(
                    (trainer.rank, each.pid)
                )
        for (is_trainer, name, state, stack), members in list(alike.items())[: 4 * _MOST_SHOWN]:
            ranks, pids = sorted({rank for rank, _ in members}), [pid for _, pid in members]
            entry = {"ranks": ranks, "pids": pids, "is_trainer": is_trainer, "name": name, "state": state}
            entries.append(entry | {"stack": stack})
    return entries
