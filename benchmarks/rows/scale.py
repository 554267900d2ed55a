"""From a fault to the last node's plan: the real coordinator, against thousands of stand-in agents.

The coordinator has the connections that it would have in a job of that size: one from each relay. The last
rack is real all the way, with a connection from each stand-in to its relay. In the others the stand-ins sit
inside their relay, since each real one has cores of its own for that hop. With no relays, all have their own.
"""

import asyncio
import collections
import dataclasses
import gc
import os
import resource
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.figures import Figure, ratio
from benchmarks.stand import Failed, Stand
from benchmarks.stand_in import TENSORS, StandIn, sums_after
from mulligan.agent.cluster.coordinator_supervisor import CoordinatorSupervisor
from mulligan.job.settings import Cluster, Settings
from mulligan.network.credentials import Credentials
from mulligan.network.dialer import Dialer
from mulligan.network.link import Link, parse
from mulligan.network.relay.mux import MuxConnection, MuxStream, MuxTransport
from mulligan.network.server import Server
from mulligan.network.streams import State
from mulligan.protocol import messages, wire
from mulligan.protocol.cluster_messages import PURPOSE, heartbeat_seconds
from mulligan.rpc.link_pb2 import Frame, Greeting

_PATIENCE_SECONDS = 120.0
_SLICES = 100


def _greet(stream: MuxStream, on_link: Callable[[Link], None]) -> None:
    def on_reply(data: bytes) -> None:
        MuxTransport(link := Link(), stream, parse(data).received)
        on_link(link)

    stream.on_frame = on_reply
    stream.send(
        Frame(version=wire.VERSION, greeting=Greeting(session=os.urandom(16), attempt=1)).SerializeToString()
    )


class Crowd:
    def __init__(self, cluster: Cluster, secret: bytes) -> None:
        self._cluster, self._credentials = cluster, Credentials(secret, PURPOSE)
        self._relay = Server(self._credentials, lambda link: link.close(), relay_to=cluster.coordinator)
        self._agents: list[StandIn] = []
        self._dialers: list[Dialer] = []
        self._muxes: list[MuxConnection] = []
        self._counts: collections.Counter[str] = collections.Counter()
        self._all: collections.defaultdict[str, asyncio.Event] = collections.defaultdict(asyncio.Event)

    async def join(self) -> None:
        cluster, size = self._cluster, self._cluster.nodes_per_relay
        port = await self._relay.start("127.0.0.1", 0)
        for rank in range(cluster.nodes):
            agent = StandIn(dataclasses.replace(cluster, rank=rank, name=f"node{rank}"), port, self._count)
            self._agents.append(agent)
            if not size or rank >= cluster.nodes - size:
                self._dial(agent)
                continue
            while not rank % size and not await self._open_mux():
                await asyncio.sleep(0.1)
            _greet(self._muxes[-1].open("127.0.0.1"), agent.greet)
        await self._from_all("joined")
        while size and sum(dialer.state is State.RELAYED for dialer in self._dialers) < size - 1:
            await asyncio.sleep(0.1)

    async def keep_pulsing(self) -> None:
        while True:
            for start in range(_SLICES):
                await asyncio.sleep(heartbeat_seconds(self._cluster) / _SLICES)
                for agent in self._agents[start::_SLICES]:
                    agent.heartbeat()

    async def recover(self, victim: int) -> float:
        """Returns the seconds from the fault to the last plan."""
        for agent in self._agents:
            agent.meet()
        await self._from_all("leased")
        for agent in self._agents:
            agent.run_ahead()
        gc.collect()
        await asyncio.sleep(0.5)
        start = time.monotonic()
        self._agents[victim].fail()
        await self._from_all("planned")
        seconds = max(agent.planned_at for agent in self._agents) - start
        self._check(self._agents[victim])
        for agent in self._agents:
            agent.heartbeat(messages.Restored({"rebuild": 0.0}))
        await self._from_all("released")
        return seconds

    async def leave(self) -> None:
        for dialer in self._dialers:
            dialer.close()
        for mux in self._muxes:
            mux.close()
        await self._relay.stop()

    def _check(self, victim: StandIn) -> None:
        senders = 0
        for agent in self._agents:
            plan = agent.plan and wire.unpack(agent.plan)
            assert isinstance(plan, messages.Restore)
            received = sum(len(each.items) for each in plan.transfers if not each.sending)
            senders += any(each.sending for each in plan.transfers)
            if (plan.point, plan.checksums, received) != (
                agent.point(),
                sums_after(agent.step),
                TENSORS * (agent is victim),
            ):
                raise Failed(f"{agent.cluster.name} has been given a wrong plan")
        if senders != 1:
            raise Failed(f"{senders} replicas are to refill one rank")

    def _dial(self, agent: StandIn) -> None:
        dialer = Dialer(self._credentials, self._cluster.coordinator, agent.greet)
        agent.on_keepalive = lambda sent: dialer.via(f"127.0.0.1:{sent.relay.port}" if sent.relay else None)
        self._dialers.append(dialer)

    async def _open_mux(self) -> bool:
        mux = MuxConnection(self._credentials, self._cluster.coordinator, _PATIENCE_SECONDS)
        self._muxes.append(mux)
        return await mux.connect()

    def _count(self, event: str) -> None:
        self._counts[event] += 1
        if self._counts[event] % self._cluster.nodes == 0:
            self._all[event].set()

    async def _from_all(self, event: str) -> None:
        await self._all[event].wait()
        self._all[event].clear()


async def _time(nodes: int, per_relay: int, faults: int, folder: Path) -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster, secret = Cluster(nodes, 0, address, nodes_per_relay=per_relay), os.urandom(32)
    crowd = Crowd(cluster, secret)
    coordinator = CoordinatorSupervisor(
        Settings(folder, (), snapshot_every=1 << 30, cluster=cluster), secret, print
    )
    pulses = None
    try:
        await asyncio.wait_for(crowd.join(), _PATIENCE_SECONDS)
        pulses = asyncio.create_task(crowd.keep_pulsing())
        victims = (nodes - 1 - turn * nodes // faults for turn in range(faults))
        return [await asyncio.wait_for(crowd.recover(victim), _PATIENCE_SECONDS) for victim in victims]
    except asyncio.TimeoutError:
        raise Failed(f"the coordinator of {nodes} nodes has stopped answering") from None
    finally:
        if pulses:
            pulses.cancel()
        await coordinator.close()
        await crowd.leave()


def seconds_to_plan(nodes: int, per_relay: int, faults: int) -> list[float]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # no real agent has the garbage of all the others
    try:
        with tempfile.TemporaryDirectory() as folder:
            return asyncio.run(_time(nodes, per_relay, faults, Path(folder)))
    finally:
        gc.enable()


def measure(stand: Stand) -> Iterator[Figure]:
    most, rack, faults = stand.size(4096, 32), stand.size(Cluster.nodes_per_relay, 4), stand.size(7, 2)
    few, some, many = (seconds_to_plan(most // share, rack, faults) for share in (4, 2, 1))
    title, direct = "fault to plan, {:,} stand-in agents", seconds_to_plan(most, 0, faults)
    yield Figure(title.format(most), "s", many, "with no relays", direct, "under 1 s", ratio(many, [1]) < 1)
    for times, smaller in ((2, some), (4, few)):
        beside, is_linear = f"{most // times:,} agents", ratio(many, smaller) <= times
        yield Figure(title.format(most), "s", many, beside, smaller, f"at most {times}", is_linear)
