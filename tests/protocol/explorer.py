"""Visits every state of the model, breadth first, so that a counter-example is a short one.

Two reductions keep that quick. Ranks of one node are interchangeable, so a state is stored with its ranks
sorted. And a rank whose next move needs nobody goes first, by that move or by a fault: it only writes its own
memory and sends, so any run can be reordered to begin that way, with the same result.
"""

import functools
import gc
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from . import proxies, state
from .cluster import Cluster
from .coordinator import Coordinator, Event
from .state import Job, Violation, World


class CounterExample(AssertionError):
    """A violation, and the events that lead to it."""


@dataclass(frozen=True)
class Result:
    states: int
    endings: frozenset[World]
    sources: frozenset[str]


def explore(job: Job, reduce: bool = True) -> Result:
    """Raises CounterExample."""
    gc.disable()  # nearly all that is allocated stays, so collecting would only cost time
    try:
        return _Explorer(job, reduce).run()
    finally:
        gc.enable()


def _sorted(world: World) -> World:
    return World(tuple(sorted(world.ranks)), *world[1:])


def _rations(world: World) -> tuple[int, int, int]:
    return world.faults, world.give_ups, world.recalls


class _Explorer:
    def __init__(self, job: Job, reduce: bool) -> None:
        self._job, self._reduce = job, reduce
        self._coordinator = Cluster(job) if job.cluster else Coordinator(job)
        self._key = _sorted if reduce and not job.cluster else lambda world: world
        self._start = self._coordinator.start()
        self._parents: dict[World, World | None] = {self._start: None}
        self._moves = functools.cache(lambda rank, peers: list(proxies.moves(job, rank, peers)))

    def run(self) -> Result:
        queue, endings = deque([self._start]), set()
        while queue:
            world = queue.popleft()
            try:
                stuck = True
                for _, _, after in self._events(world):
                    # A job that only a further fault, a timeout or a recall would move is stuck.
                    stuck = stuck and _rations(after) != _rations(world)
                    after = self._key(after)
                    if after not in self._parents:
                        self._parents[after] = world
                        queue.append(after)
                if stuck:
                    self._check_end(world)
                    endings.add(world if self._job.cluster else _sorted(world))
            except Violation as violation:
                raise CounterExample("\n".join([str(violation), *self._trace(world)])) from None
        return Result(len(self._parents), frozenset(endings), frozenset(self._coordinator.sources))

    def _events(self, world: World) -> Iterator[Event]:
        ranks = world.ranks
        peers = proxies.Peers(
            min([rank.reduced for rank in ranks]),
            any(rank.at in (state.DEAD, state.STOPPED) for rank in ranks),
            any(rank.told_to_abort or rank.at == state.REPORTED for rank in ranks),
        )
        if self._job.board and len({rank.posted for rank in ranks}) == 1:
            is_any_absent = any(
                r.at in (state.REDUCING, state.SECURING) and r.met <= r.step == r.posted for r in ranks
            )
            peers = peers._replace(board=ranks[0].posted, is_any_absent=is_any_absent)
        first = [n for n, rank in enumerate(ranks) if self._reduce and proxies.needs_nobody(self._job, rank)]
        for number in [min(first, key=ranks.__getitem__)] if first else range(len(ranks)):
            for label, rank, faults, give_ups in self._moves(ranks[number], peers):
                if faults <= world.faults and give_ups <= world.give_ups:
                    after = World(
                        (*ranks[:number], rank, *ranks[number + 1 :]),
                        world.faults - faults,
                        world.give_ups - give_ups,
                        world.phase,
                        world.guarded and not give_ups,
                        *world[5:],
                    )
                    yield number, label, after
        if not first:
            yield from self._coordinator.events(world)

    def _check_end(self, world: World) -> None:
        steps = self._job.steps
        if world.phase != state.RUNNING or any((r.at, r.step) != (state.READY, steps) for r in world.ranks):
            raise Violation("deadlock")
        if any((rank.weights, rank.delivered) != (steps, steps) for rank in world.ranks):
            raise Violation("the job does not end as the fault-free one does")

    def _trace(self, last: World) -> Iterator[str]:
        """Runs the path again without sorting, so that each rank keeps its number."""
        path = []
        while (parent := self._parents[last]) is not None:
            path.append(last)
            last = parent
        world = self._start
        for line, wanted in enumerate(reversed(path), 1):
            number, label, world = next(e for e in self._events(world) if self._key(e[2]) == wanted)
            yield f"{line:3}. {'the coordinator' if number is None else f'rank {number}'} {label}"
        yield f"and then, with the coordinator {world.phase}:"
        for number, rank in enumerate(world.ranks):
            yield f"     rank {number}: {rank.at}, weights {rank.weights}{', frozen' * rank.frozen}"
