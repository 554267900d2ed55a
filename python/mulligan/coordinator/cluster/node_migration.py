"""Moves a node's processes to a spare node, while all others stand still.

The old processes are killed only once the new ones exist, so a move that fails leaves the job as it was.
Only within one machine must they go first, since the new ones need their very ports.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence

from mulligan.coordinator.cluster.membership import Membership
from mulligan.coordinator.cluster.remote import RemoteNode
from mulligan.coordinator.nodes import ask_each
from mulligan.errors import CriuError, MulliganError
from mulligan.protocol import connection_map, orders
from mulligan.protocol.cluster_messages import Ship
from mulligan.protocol.routes import Endpoint, Route
from mulligan.protocol.trainer import Node

_TRIES = 3
_RETRY_SECONDS = 0.2
_NUMBER = 1

Capture = Callable[[], Mapping[Node, orders.Capture]]
"""It is called once the old node's proxies are stopped."""
Rewiring = tuple[Sequence[Mapping[Route, Route]], Mapping[Endpoint, str]]
"""Each node's new routes, and where the moved node's listeners are."""


class Torn(MulliganError):
    """The old processes are gone, and the new ones do not run."""


async def move_node(membership: Membership, old: RemoteNode, new: RemoteNode, capture: Capture) -> None:
    if not membership.is_running:
        raise orders.Exited("the job's command is not running on every node")
    await ask_each((node, orders.Prepare()) for node in (old, new))
    involved = [*membership.active, new]
    for tries_left in reversed(range(_TRIES)):
        try:
            try:
                rewiring = await _copy(membership, old, new, capture)
            except CriuError:
                if not tries_left:
                    raise
            else:
                await _switch(membership, old, new, rewiring)
                return
        finally:
            # Asked even if we are cancelled, so that a spare does not keep half-made processes.
            closing = asyncio.ensure_future(ask_each([(node, orders.Close()) for node in involved]))
            closing.add_done_callback(lambda task: task.cancelled() or task.exception())
            with contextlib.suppress(MulliganError):
                await asyncio.shield(closing)
        await asyncio.sleep(_RETRY_SECONDS)


def _is_same_machine(old: RemoteNode, new: RemoteNode) -> bool:
    return old.hello.addresses == new.hello.addresses


async def _copy(membership: Membership, old: RemoteNode, new: RemoteNode, capture: Capture) -> Rewiring:
    node_rank, nodes = old.node_rank, membership.active
    assert node_rank is not None
    for order in (orders.Open(_NUMBER, is_move=True), orders.Pause()):
        await ask_each([(old, order)])
    await ask_each([(node, capture()[old] if node is old else orders.StandStill()) for node in nodes])
    parts = await membership.survey()
    await ask_each([(old, orders.Dump())])
    await ask_each([(old, orders.Write("a move", parts[node_rank]))])
    await ask_each([(old, Ship(node_rank, _NUMBER, new.address, is_urgent=True, is_move=True))])
    (chosen,) = await ask_each([(new, orders.Choose(is_move=True))])
    assert chosen.part
    routes = connection_map.reroute(parts, [(new if node is old else node).hello.addresses for node in nodes])
    if not _is_same_machine(old, new):
        await ask_each([(new, orders.Load(routes[node_rank], is_move=True))])
    return routes, connection_map.redirects(chosen.part, new.hello.addresses)


async def _switch(membership: Membership, old: RemoteNode, new: RemoteNode, rewiring: Rewiring) -> None:
    (routes, listeners), node_rank = rewiring, old.node_rank
    assert node_rank is not None
    old.trainers.clear()  # their deaths are expected
    try:
        await ask_each([(old, orders.Kill())])
        if _is_same_machine(old, new):
            await ask_each([(new, orders.Load(routes[node_rank], is_move=True))])
        membership.record(old, None)
        membership.assign(new, node_rank)
        membership.redirect(listeners)
        redirects = (orders.Redirect(membership.listeners, own) for own in routes)
        await ask_each(zip(membership.active, redirects, strict=True))
        await ask_each([(new, orders.Run())])
    except MulliganError as error:
        raise Torn(str(error)) from None
    membership.assign(old, None)
    with contextlib.suppress(MulliganError):  # it is a spare now
        for order in (orders.Close(), orders.Clear()):
            await old.ask(order)
