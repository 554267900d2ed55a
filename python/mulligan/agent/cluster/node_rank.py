"""The node rank whose processes this agent runs, if any. A node rank can move from one node to another."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

from mulligan import criu
from mulligan.agent.cluster.buddy_store import BuddyStore
from mulligan.agent.cluster.peers import Peers
from mulligan.agent.node import Node
from mulligan.checkpoints.store import Choice, Store, name_of, number_of, part_store
from mulligan.errors import MulliganError
from mulligan.host.progress import Progress
from mulligan.job.settings import Settings
from mulligan.job_folder import JobFolder
from mulligan.protocol import cluster_messages, orders


class NodeRank:
    def __init__(self, settings: Settings, node: Node, peers: Peers) -> None:
        assert settings.cluster
        self._folder, self._node, self._rank = JobFolder(settings.job_dir), node, settings.cluster.rank
        self.buddy_store = BuddyStore(
            peers, settings.cluster.buddy_memory, settings.cluster.timeout, self._folder.arriving
        )
        node.restorer.find_copy = self._find_copy
        self.number: int | None = None
        self.no_criu = ""
        self.has_begun = self.is_torn = False
        self._store = Store(self._folder.checkpoints)
        self._addresses: tuple[str, ...] = ()
        """The addresses of the nodes that its processes have run on."""
        self._shipped: Progress | None = None
        """During a move."""

    @property
    def progress(self) -> float | None:
        """Of a checkpoint, or of a move, whose second half is the copy to the spare."""
        written = self._node.progress
        if written is None or self._shipped is None:
            return written
        return (written + (self._shipped.share() or 0)) / 2

    def take(self, assigned: cluster_messages.Assigned) -> bool:
        """Returns whether the command is to be started now."""
        self.number = assigned.node_rank
        self._store = part_store(assigned.checkpoint_dir, assigned.node_rank or 0)
        if self._rank:  # it may have been given a job folder of its own, where `resume` will look
            with contextlib.suppress(OSError):
                self._folder.note_checkpoints(assigned.checkpoint_dir)
        self._node.keep_in(self._store, assigned.job)
        self._node.supervisor.last_number = assigned.first_number
        if assigned.node_rank is None:
            self._node.stop_listening_for_shims()
            self.is_torn = False
        if starts := assigned.starts and not self.has_begun:
            self._node.listen_for_shims()
            self.has_begun = True
        return starts

    async def let_go(self) -> None:
        with contextlib.suppress(MulliganError):
            await self._node.ask(orders.Close())

    async def give_up(self) -> None:
        """Precondition: its processes have been killed."""
        self.number, self.is_torn = None, False
        self._node.stop_listening_for_shims()
        await self.let_go()
        await self._node.ask(orders.Clear())

    def obey(self, order: orders.Order[Any]) -> object:
        match order:
            case cluster_messages.Ship():
                return self.buddy_store.ship(
                    order, self._source(order), self._shipped if order.is_move else None
                )
            case orders.Open():
                self._shipped = Progress() if order.is_move else None
            case orders.Abandon() | orders.Kill():
                self.is_torn = True
            case orders.Write(part=part) if part:
                addresses = tuple(sorted({*self._addresses, *criu.local_addresses()}))
                order = dataclasses.replace(
                    order, part=dataclasses.replace(part, door=self._node.known_job_dir, addresses=addresses)
                )
            case orders.Choose():
                return self._choose(order)
            case orders.Run():
                return self._run(order)
        return self._node.obey(order)

    def _source(self, order: cluster_messages.Ship) -> Path | None:
        if order.node_rank != self.number:
            return None
        return (self._folder.moving if order.is_move else self._store.path) / name_of(order.number)

    def _find_copy(self, order: orders.Choose) -> Choice | None:
        if order.is_move:
            return self.buddy_store.take_move()
        if self.number is None:
            return None
        at_most = 2**63 if order.at_most is None else order.at_most
        on_disk = max((n for n in map(number_of, self._store.checkpoints()) if n <= at_most), default=0)
        return self.buddy_store.take_copy(self.number, range(on_disk, at_most + 1))

    async def _choose(self, order: orders.Choose) -> orders.Chosen:
        chosen = await self._node.ask(order)
        if chosen.part is None:
            raise MulliganError(f"{chosen.path} is of a job of one node")
        try:
            chosen.part.door.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise MulliganError(
                f"cannot make {chosen.part.door}, which the job knows: {error.strerror}"
            ) from None
        if chosen.part.door.stat().st_uid != os.geteuid():  # that user could then pose as the agent
            raise MulliganError(f"{chosen.part.door}, which the job knows, belongs to another user here")
        self._node.known_job_dir, self._addresses = chosen.part.door, chosen.part.addresses
        return chosen

    async def _run(self, order: orders.Run) -> orders.Started:
        self._node.listen_for_shims()
        started = await self._node.ask(order)
        self.has_begun, self.is_torn = True, False
        self.buddy_store.tidy()
        return started
