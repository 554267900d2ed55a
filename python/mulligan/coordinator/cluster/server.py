"""The coordinator of a job of several nodes: it admits agents, hears them, and notices when one is gone."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mulligan import faults
from mulligan.coordinator.checkpointing import contents
from mulligan.coordinator.checkpointing.rewinds import Loss
from mulligan.coordinator.cluster import node_migration
from mulligan.coordinator.cluster.exit_policy import ExitPolicy, failure_of
from mulligan.coordinator.cluster.leases import Leases
from mulligan.coordinator.cluster.membership import Membership
from mulligan.coordinator.cluster.remote import RemoteNode, RemoteTrainer
from mulligan.coordinator.cluster.wal import WriteAheadLog
from mulligan.coordinator.coordinator import Coordinator
from mulligan.coordinator.ranks import Group
from mulligan.errors import MulliganError, Suspended, say
from mulligan.host.pause_detector import PauseDetector
from mulligan.job.journal import Entry, is_resumable
from mulligan.job.settings import Settings
from mulligan.job_folder import JobFolder
from mulligan.network.link import Link
from mulligan.protocol import cluster_messages, hosting, messages, orders, wire
from mulligan.protocol.cluster_messages import Attached, Hello
from mulligan.protocol.gate import Arrivals, GateReplies, is_consistent
from mulligan.protocol.points import Point, RecoveryPoints
from mulligan.protocol.trainer import Node, Trainer, rank_numbers

_TICK_SECONDS = 0.1
_LOOKS_PER_SECOND = 4096  # at all nodes together, for one that has fallen silent
_GATHERING_SECONDS = 600.0
_FLUSH_SECONDS = 2.0
# A node that is cut off ends its processes after the timeout. Its node rank is given away this much later.
_FENCE_MARGIN = 1.25


class CoordinatorServer(Coordinator):
    def __init__(self, settings: Settings, wal_path: Path, run: str) -> None:
        assert settings.cluster
        self._cluster, self._run = settings.cluster, run
        copy = JobFolder(settings.job_dir).coordinator_journal
        self.wal = wal = WriteAheadLog(wal_path, copy, self._publish_soon)
        self._membership = membership = Membership(settings, wal, run)
        super().__init__(settings, wal, membership, gpus=2**31)  # until all nodes have joined
        self._leases = Leases(self._job, self._gate_driver, self._checkpointer, self.hear)
        self._exit_policy = ExitPolicy(
            membership, self._crashes, self._rewinds, self._checkpointer, self._lose, self._stopping
        )
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Once every node's command has exited."""
        self._started = time.monotonic()
        self._has_begun = wal.has_begun
        """Every node rank has had an agent."""
        self.is_ready = asyncio.Event()
        """After a restart, only once the agents have returned."""
        self._relays: dict[RemoteNode, RemoteNode] = {}
        self._moving: RemoteNode | None = None
        self._is_publishing = self._is_urgent = False
        self._first: RemoteNode | None = None
        """Node 0, which has started us."""
        self._injections.continue_from(wal.pending, wal.armed)
        self._recoveries.continue_from(wal.recoveries)
        self._checkpointer.export_step = wal.export_step
        if wal.checkpoint_step is not None:
            self._checkpointer.continue_from(wal.checkpoint_step)
        if wal.is_continued:
            self._leases.recalls.start_holding()  # until `_take_over`
        else:
            self.is_ready.set()
        self._tasks.start(self._watch())

    def on_link(self, link: Link) -> None:
        def greet(hello: object) -> None:
            link.on_message = lambda message: None  # unless it is welcome
            problem = "an agent must begin with its greeting"
            if isinstance(hello, Hello):
                if self.is_ending and not hello.run:  # it may be early for the next job at this address
                    return
                if not (problem := self._object_to(hello)):
                    self._welcome(link, hello)
                    return
            link.send(cluster_messages.Dismissed({"steps": None, "ranks": []}, problem, 1))

        link.on_message = greet

    async def dismiss(self) -> None:
        """Ends the job, and tells every agent how it has ended."""
        error = self.stopped.result() if self.stopped.done() else None
        self.end()
        self.is_ending = True
        reason, status = (str(error), error.status) if error else ("", 0)
        failed = next((node for node in self._membership.active if node.command_state.exit_code), None)
        if failed and not error:  # for the spares, of which node 0 may be one
            reason, status = failure_of(failed), failed.command_state.exit_code or 1
        dismissed = wire.pack(cluster_messages.Dismissed(self.summary(), reason, status))
        for node in self._membership.connected.values():
            self._send_keepalive(node)
            node.link.send(dismissed)
        flushes = [node.link.flush() for node in self._membership.connected.values()]
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*flushes, return_exceptions=True), _FLUSH_SECONDS)

    def on_first_node_gone(self) -> None:
        told = "node 0 has ended, and the coordinator with it"
        resume = Suspended(f"{told}; continue with `mulligan resume` on every node")
        self._stopping.finish(
            self._stopping.reason or (resume if self._rewinds.is_possible else MulliganError(told))
        )

    def status(self) -> dict[str, Any]:
        nodes = self._membership.status()
        moved = self._moving.progress if self._moving else None
        return {**super().status(), "nodes": nodes, "coordinator_pid": os.getpid(), "move_progress": moved}

    def inject(self, fault: faults.Fault) -> None:
        self._journal.write("armed", number=self._injections.add(fault), fault=str(fault))

    def _on_injected(self, trainer: Trainer, injected: messages.Injected) -> None:
        self._journal.write("disarmed", number=injected.fault)
        super()._on_injected(trainer, injected)

    async def _move_node(self, node: Node, target: Node | None, frozen: Group) -> list[Trainer]:
        assert isinstance(node, RemoteNode)
        # Replicas on the other nodes have the weights. If not, there is the snapshot.
        rescued = {member: orders.Rescued() for member in frozen if member.node is node}
        capture = functools.partial(contents.orders_for, self._ranks, [node], rescued)
        with self._stalls.pause():
            async with self._checkpointer.lock:
                spares, moved = self._membership.spares_for(node), list[Trainer](node.trainers.values())
                new = next((spare for spare in spares if target in (None, spare)), None)
                if new is None:
                    raise MulliganError("no spare node is free any more")
                node.is_retired, self._moving = target is None, node
                try:
                    await node_migration.move_node(self._membership, node, new, capture)
                except node_migration.Torn as error:
                    self._rewind_or_stop(moved, f"the move of {node.name} has failed ({error})", str(error))
                    raise asyncio.CancelledError from None
                finally:
                    self._moving = None
        for trainer in moved:
            self._stragglers.forget(trainer)
        return moved

    # While the agents hold a lease on the gate.

    def hear(self, trainer: Trainer, epoch: int, message: object) -> None:
        if not self._leases.recalls.holds((trainer.number, epoch, message)):
            super().hear(trainer, epoch, message)

    def _on_gate_opened(self, group: Group, arrivals: Arrivals, replies: GateReplies) -> None:
        if not self._recoveries.is_active:
            self._leases.consider(group, arrivals, replies)

    def _freeze(self, group: Group, epoch: int) -> None:
        super()._freeze(group, epoch)
        self._leases.on_freeze(group)

    async def _settle(self) -> None:
        await self._leases.settle()

    def _discard_ranks(self) -> None:
        super()._discard_ranks()
        self._leases.discard()
        for spare in self._membership.spares():  # a lost node cannot end its ranks' proxies there
            self._tasks.start(_clear(spare))

    def _review(self, group: Group, now: float) -> None:
        recalls = self._leases.recalls
        if not (recalls.is_holding or self._leases.review(group)):
            super()._review(group, now)
        elif not recalls.is_holding:
            for member in group:
                self._snapshot_policy.trim(member)
            self._stragglers.review(group, now)
            self._monitor.find_hangs(group, now)

    # Agents that come.

    def _object_to(self, hello: Hello) -> str:
        theirs, ours, rival = hello.cluster, self._cluster, self._membership.by_rank.get(hello.cluster.rank)
        if theirs.rank == 0 and hello.run != self._run:
            return f"another node 0 is listening at {theirs.coordinator}; choose another with --coordinator"
        if hello.run not in ("", self._run):
            return f"node 0 has been started again at {theirs.coordinator}; start this node again too"
        flags = ("--nnodes", ours.nodes, theirs.nodes), ("--node-timeout", ours.timeout, theirs.timeout)
        for flag, mine, other in flags:
            if mine != other:
                return f"{flag} is {other:g} here and {mine:g} on node 0; give all nodes the same"
        if not self._has_begun and theirs.is_resuming != ours.is_resuming:
            command = "resume" if ours.is_resuming else "run"
            return f"node 0 was started with `mulligan {command}`; do the same here"
        if rival and not self._has_begun and rival.hello.identity != hello.identity:
            return f"{rival.name} has --node-rank {theirs.rank} already"
        return "the job is ending" if self.is_ending else ""

    def _welcome(self, link: Link, hello: Hello) -> None:
        membership, wal, rank = self._membership, self.wal, hello.cluster.rank
        if earlier := membership.connected.get(hello.identity):
            self._lose(earlier, "has lost its session")
        node = RemoteNode(link, hello, cluster_messages.heartbeat_seconds(self._cluster))
        membership.add(node)
        node.is_retired = hello.identity in wal.retired
        link.on_message = lambda message: self._hear(node, message)
        link.on_question = self._on_question
        link.on_closed = lambda reason: self._lose(node, "has left")
        if self._is_returning and (node_rank := wal.node_ranks.get(hello.identity)) is not None and hello.run:
            membership.assign(node, node_rank)  # it may never have heard of that
            for each in hello.trainers:
                state = replace(each.persisted, points=RecoveryPoints(each.persisted.points.snapshot))
                self.admit(RemoteTrainer(node, each), state)
        elif not self._has_begun and rank < self._cluster.nodes:
            self._add_faults(hello)
            membership.assign(node, rank, starts=not self._cluster.is_resuming)
        else:
            if hello.command_state.is_running or hello.trainers:  # its node rank has been given away
                node.order(orders.Abandon())
                self._tasks.start(_clear(node))
            membership.assign(node, None)
        self._send_keepalive(node)
        self._go_on()

    def _add_faults(self, hello: Hello) -> None:
        """All nodes may have been given the same flags."""
        known = list(self._injections.given)
        for fault in hello.faults:
            if fault in known:
                known.remove(fault)
                continue
            try:
                self.inject(fault)
            except MulliganError as error:
                self.stop(error)

    def _go_on(self, has_waited: bool = False) -> None:
        membership = self._membership
        if self._is_returning:
            if len(membership.by_rank) < len(self.wal.node_ranks) and not has_waited:
                return
            self.is_ready.set()
            self.note("coordinator_restarted", nodes=len(membership.connected))
            greetings = [node.hello for node in membership.active]
            is_torn = any(hello.is_torn or not hello.command_state.has_begun for hello in greetings)
            if self._has_begun and (is_torn or not membership.is_full):
                what = "was restoring the job" if membership.is_full else "had lost a node"
                self._rewind_or_stop([], f"the coordinator {what} when it died", what)
                self._discard_ranks()
            else:
                self._take_over()
                if (number := self.wal.uncopied) is not None:
                    membership.on_checkpoint(number, self.wal.steps[number])
        if membership.is_full and not self._has_begun:
            self._has_begun = True
            self._journal.write("begun")
            self._injections.gpus = sum(node.hello.gpus for node in membership.active)
            self._injections.check_pending()
            if self._cluster.is_resuming:
                self._rewinds.resume()

    def _take_over(self) -> None:
        """Ranks under a lease just go on. Any other may wait for a reply that is lost, so it is replayed."""
        known = {each.number: each for node in self._membership.active for each in node.hello.trainers}
        leased, lost = list[Trainer](), list[Trainer]()
        for group in self._ranks.groups():
            if not any(member.number in known for member in group):
                continue  # they have attached since
            kept = [known[member.number] for member in group if member.number in known]
            for each, snapshot in zip(kept, _snapshots(kept), strict=True):
                self._gate.admit(each.number, RecoveryPoints(snapshot))
            leases = {each.lease for each in kept}
            if len(kept) == len(group) and len(leases) == 1 and 0 not in leases:
                leased += group
            elif any(each.ended is None for each in kept):
                lost += group
        self._leases.take_over(leased)
        for trainer in self._ranks:
            self._membership.release_gpus(trainer)
        for each in known.values():
            if each.ended:
                self.hear(self._ranks[each.number], 0, each.ended)
        if lost:
            self._recoveries.restart(lost, "the return of the coordinator")

    # What they say.

    def _hear(self, node: RemoteNode, message: object) -> None:
        if self.is_ending:
            return
        match message:
            case cluster_messages.Heartbeat(stats_by_trainer, sent, command_state, progress):
                node.progress = progress
                for number, stats in stats_by_trainer.items():
                    if trainer := node.trainers.get(number):
                        trainer.update(stats)
                for number, epoch, packed in sent:
                    if trainer := node.trainers.get(number):
                        self.hear(trainer, epoch, wire.unpack(packed))
                if command_state:
                    node.command_state = command_state
                    self._review_exits()
            case cluster_messages.GpuList(gpus):
                self._membership.on_gpus(node, gpus)
            case cluster_messages.LeaseReport():
                self._leases.on_lease_report(node, message)
            case cluster_messages.WantRecall(lease):
                self._leases.on_want_recall(lease)
            case Attached():
                self._on_attached(node, message)
            case cluster_messages.Note(event, fields):
                self.note(event, **{**fields, "node": node.name})
            case cluster_messages.StopJob(reason):
                self.stop(reason)
            case cluster_messages.NoCriu(reason):
                self.on_no_criu(f"on {node.name}, {reason}")
            case _:
                raise TypeError(f"the coordinator has no handler for {type(message).__name__}")

    def _on_attached(self, node: RemoteNode, attached: Attached) -> None:
        if node.node_rank is None:
            return
        if isinstance(moved := self._ranks.get(attached.number), RemoteTrainer):
            moved.move_to(node, attached)
            self._gate.admit(moved.number, attached.persisted.points)
            self._injections.arm(moved)
        else:
            self.admit(RemoteTrainer(node, attached), attached.persisted)

    async def _on_question(self, question: object) -> cluster_messages.Preempted:
        if not isinstance(question, cluster_messages.Preempt):
            raise MulliganError("the coordinator answers only a Preempt")
        await self.is_ready.wait()
        return cluster_messages.Preempted(await asyncio.shield(self.suspend_on(question.signal)))

    @property
    def _is_returning(self) -> bool:
        return not self.is_ready.is_set()

    @property
    def _is_calm(self) -> bool:
        """Until all nodes are back, GPUs look free and stages seem to have lost their neighbours."""
        return super()._is_calm and not self._is_returning

    # Agents that go.

    async def _watch(self) -> None:
        cluster, sent_at, pause_detector = self._cluster, 0.0, PauseDetector(self._cluster.timeout)
        pause, was_silent = contextlib.ExitStack(), False
        while not self.is_ending:
            now = await pause_detector.tick(max(_TICK_SECONDS, cluster.nodes / _LOOKS_PER_SECOND))
            nodes = list(self._membership.connected.values())
            silent = (node for node in nodes if node.is_silent(now))
            is_silent = any(node.node_rank is not None or self._membership.guests(node) for node in silent)
            if not is_silent:
                pause.close()
            elif not was_silent:  # the others may be waiting for it, through no fault of their own
                pause.enter_context(self._stalls.pause())
            was_silent = is_silent
            if now - sent_at > cluster_messages.keepalive_seconds(cluster):
                sent_at, self._relays = now, self._membership.assign_relays(now)
                for node in nodes:
                    self._send_keepalive(node)
            if pause_detector.is_waking:
                continue
            for node in nodes:
                if now - node.link.heard_at > _FENCE_MARGIN * cluster.timeout + node.lag:
                    self._lose(node, f"has been silent for {cluster.timeout:g} s")
            if self._is_returning and now - self._started > _FENCE_MARGIN * cluster.timeout:
                self._go_on(has_waited=True)
            elif not self._has_begun and now - self._started > _GATHERING_SECONDS:
                absent = min(set(range(cluster.nodes)) - self._membership.by_rank.keys())
                self.stop(f"node {absent} has not joined within {_GATHERING_SECONDS / 60:g} minutes")
            self._review_exits()

    def _review_exits(self) -> None:
        if (
            not (self._is_returning or self._is_stopping or self.finished.done())
            and self._exit_policy.review()
        ):
            self.finished.set_result(None)

    def _lose(self, node: RemoteNode, what: str) -> None:
        if self._membership.connected.get(node.hello.identity) is not node or self.is_ending:
            return
        if node is self._first:
            self.on_first_node_gone()
            return
        for guest in self._membership.guests(node):  # which then fails, as if its proxy had died
            guest.node.order(hosting.CloseMirror(guest.number, node.name))
        trainers = list[Trainer](node.trainers.values())
        if node.node_rank is not None and node.command_state.exit_code == 0 and not trainers:
            del self._membership.connected[node.hello.identity]  # it is done, and keeps its node rank
            return
        had_node_rank = node.node_rank is not None
        self._membership.drop(node)
        node.link.close(f"the coordinator has given up on {node.name}")
        ranks = rank_numbers(trainers)
        self.note("node_lost", node=node.name, ranks=ranks, reason=f"it {what}")
        if not had_node_rank:
            say(f"the spare node {node.name} {what}")
        elif self._is_returning:
            pass
        elif not self._has_begun:
            self.stop(f"{node.name} {what} before all nodes had joined")
        elif self._is_stopping:
            self._stopping.hurry()
        elif not self._checkpointer.has_suspended:
            self._rewind_or_stop(trainers, f"{node.name} {what}", f"its node {what}")

    def _rewind_or_stop(self, trainers: list[Trainer], told: str, detail: str) -> None:
        step = max((each.shared.iteration for each in self._ranks.without_helpers), default=0)
        loss = Loss("node", rank_numbers(trainers), step, detail, told)
        if self._rewinds.is_possible and not (self._membership.is_full or self._membership.has_spare):
            self._checkpointer.save_snapshots(told)  # the rewind drops them, and may then wait in vain
        if not self._rewinds.go_back(loss):
            self.stop(f"{told}, and there is no checkpoint to go back to (see --checkpoint-every)")

    def _publish_soon(self, entry: Entry) -> None:
        """Node 0's journal is the one that people follow. The others get their entries with a keepalive.

        They hear of a checkpoint at once, since it decides their exit status if node 0 is lost.
        """

        def publish() -> None:
            is_urgent, self._is_publishing, self._is_urgent = self._is_urgent, False, False
            if self._first and not self.is_ending:
                for node in self._membership.connected.values() if is_urgent else [self._first]:
                    self._send_keepalive(node)

        self._is_urgent |= is_resumable(entry)
        if not self._is_publishing:
            self._is_publishing = True
            asyncio.get_running_loop().call_soon(publish)

    def _send_keepalive(self, node: RemoteNode) -> None:
        if node.hello.cluster.rank == 0:
            self._first = node
        entries, node.entries = self.wal.public[node.entries :], len(self.wal.public)
        relay = self._relays.get(node)
        node.link.send(cluster_messages.Keepalive(tuple(entries), relay.address if relay else None))


async def _clear(node: RemoteNode) -> None:
    with contextlib.suppress(MulliganError):
        await node.ask(orders.Clear())


def _snapshots(kept: Sequence[Attached]) -> list[Point | None]:
    """The last coordinator may have died as it told the agents of a commit, which all had then offered."""
    confirmed = [each.persisted.points.snapshot for each in kept]
    if _are_one(confirmed):
        return confirmed
    offered = [each.offered for each in kept]
    pairs = zip(confirmed, offered, strict=True)
    is_committed = any(one and other and one.position == other.position for one, other in pairs)
    if is_committed and all(confirmed) and _are_one(offered):
        return offered
    # Under a lease, an agent that has committed one may have offered the next already.
    newest = max(each.step if each else 0 for each in confirmed)
    mixed = [
        one if one and one.step == newest else other for one, other in zip(confirmed, offered, strict=True)
    ]
    is_one_step = all(each and each.step == newest for each in mixed)
    return mixed if is_one_step and all(confirmed) and _are_one(mixed) else [None] * len(kept)


def _are_one(snapshots: Sequence[Point | None]) -> bool:
    return all(snapshots) and is_consistent(each.objects.counts for each in snapshots if each)
