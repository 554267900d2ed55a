"""How many steps a job with no replica redoes, and what a snapshot costs the coordinator of many ranks."""

import asyncio
import contextlib
import dataclasses
import gc
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from benchmarks.figures import Figure, ratio
from benchmarks.stand import ROOT, Failed, Stand, script
from benchmarks.stepping import LARGE_MODEL, for_large_model
from mulligan.agent.snapshot_table import SnapshotTable
from mulligan.coordinator.cluster.remote import RemoteNode, RemoteTrainer
from mulligan.coordinator.coordinator import Coordinator
from mulligan.coordinator.nodes import Nodes
from mulligan.job.journal import Journal
from mulligan.job.settings import Cluster, Settings
from mulligan.protocol import cluster_messages, messages, orders, wire
from mulligan.protocol.points import Block, Communicator, Count, Iteration, Objects, Point, RecoveryPoints
from mulligan.protocol.pool import CHUNK_BYTES

_FAULT_STEP, _ROUNDS = 8, 3
_TARGET = "1, or 2 if the fault meets the copy"


def _redone(stand: Stand, command: list[str], ranks: int, timed: bool, flags: list[object]) -> list[float]:
    fault = f"--inject=sticky:step={_FAULT_STEP},phase=backward"
    with stand.start(command, [fault, *flags], ranks, timed) as job:
        for _ in job.lines():
            pass
        if not (recoveries := job.events("recovered")):
            raise Failed(f"a job did not recover:\n{job.said()[-2000:]}")
        return [float(each["steps_replayed"]) for each in recoveries]


def _steps_redone(stand: Stand) -> Iterator[Figure]:
    gpt, steps = ROOT / "examples/gpt.py", ("--steps", _FAULT_STEP + 1)
    jobs = [
        ("GPT on 1 GPU", stand, script(gpt, *steps, "--pause", 0.3), 1, False),
        ("GPT in 2 shards", stand, script(gpt, *steps, "--pause", 0.3, "--shard", 2, ranks=2), 2, False),
    ]
    if not (stand.quick or stand.real_gpus):
        command = script("training", *steps, *LARGE_MODEL, ranks=2)
        jobs.append(("7B under FSDP (modelled)", for_large_model(stand), command, 2, True))
    for name, own_stand, command, ranks, timed in jobs[: stand.size(len(jobs), 1)]:
        if stand.has(ranks):
            ours = _redone(own_stand, command, ranks, timed, [])
            since = [_FAULT_STEP - 1.0]  # the validation's snapshot is of step 2
            yield Figure(
                f"steps redone, {name}", "", ours, "since the validation", since, _TARGET, max(ours) <= 2
            )


def _point(step: int, rank: int, ranks: int) -> Point:
    world = Communicator("world", rank, 0, (), Count(ranks, step, 0, rank))
    return Point(step << 16, step, step, step, Objects((), {0: world}), iteration=Iteration(step))


def _admit(coordinator: Coordinator, rank: int, ranks: int, link: Any) -> RemoteTrainer:
    cluster = Cluster(ranks, rank, "127.0.0.1:0", name=f"node{rank}")
    node = RemoteNode(link, cluster_messages.Hello("", "", cluster, 0, (), ("",), 1, 1 << 40, 0), 0.0)
    stats = cluster_messages.RankStats(steps_logged=1, gpus=(0,))
    state = orders.PersistedRankState(RecoveryPoints(_point(1, rank, ranks)), next_validation=1 << 30)
    joins = {0: messages.Join("world", rank, ranks, slot=0)}
    attached = cluster_messages.Attached(rank + 1, 1, 1 << 30, rank, True, ranks, joins, stats, state)
    coordinator.admit(trainer := RemoteTrainer(node, attached), state)
    return trainer


async def _time_rounds(ranks: int, chunks: int, journal: Journal, folder: Path) -> list[float]:
    """The coordinator's time for a gate with a snapshot and its commit, less that for a gate with none."""
    link = SimpleNamespace(send=wire.encode)
    nodes = Nodes(cast(Any, SimpleNamespace(is_running=True)))
    coordinator = Coordinator(Settings(folder, (), snapshot_every=2), journal, nodes, ranks)
    trainers = [_admit(coordinator, rank, ranks, link) for rank in range(ranks)]
    places = tuple(range(0, chunks * CHUNK_BYTES, CHUNK_BYTES))
    saved = tuple(Block(place, CHUNK_BYTES) for place in places)
    known = SnapshotTable().add(Point(saved=saved, saved_sums=places, places=places))

    def hear(sent: list[object]) -> float:
        packed, start = [*map(wire.pack, sent)], time.process_time()
        for trainer, message in zip(trainers, packed, strict=True):
            coordinator.hear(trainer, 0, wire.unpack(message))
        return time.process_time() - start

    def take_step(step: int) -> float:
        points = [_point(step, rank, ranks) for rank in range(ranks)]
        seconds = hear(
            [messages.Arrival(p.objects.counts, step, 1, True, iteration=p.iteration) for p in points]
        )
        if step % 2 == 0:
            lists = {name: getattr(known, name) for name in ("saved", "saved_sums", "places", "handle")}
            seconds += hear([messages.Saved(dataclasses.replace(each, **lists), 0.0) for each in points])
            if any(not (taken := each.points.snapshot) or taken.step != step for each in trainers):
                raise Failed("the coordinator has not committed a snapshot")
        return seconds

    take_step(2)
    return [-take_step(step) + take_step(step + 1) for step in range(3, 3 + 2 * _ROUNDS, 2)]


def seconds_in_coordinator(ranks: int, chunks: int) -> list[float]:
    gc.disable()
    try:
        with (
            tempfile.TemporaryDirectory() as name,
            contextlib.closing(Journal(Path(name, "journal"))) as journal,
        ):
            return asyncio.run(_time_rounds(ranks, chunks, journal, Path(name)))
    finally:
        gc.enable()


def measure(stand: Stand) -> Iterator[Figure]:
    ranks = stand.size(4096, 32)
    many, few = (seconds_in_coordinator(ranks, chunks) for chunks in (10_000, 10))
    name = f"a snapshot of {ranks:,} ranks with 10,000 chunks each, in the coordinator"
    yield Figure(name, "s", many, "10 chunks each", few, "under 0.2 s", ratio(many, [0.2]) < 1)
    yield from _steps_redone(stand)
