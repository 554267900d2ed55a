"""A model of a cluster, in which each rank has a node of its own and rank 0's is the root of the tree.

Each agent runs the real `TreeBarrier` with its `LeaseBuffer`, and the coordinator the real `Recalls`. The
model is what surrounds them: the links, which keep their order and may be slow, `Uplink` and `Leases`.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from types import SimpleNamespace

from mulligan.protocol import cluster_messages, messages
from mulligan.protocol.cluster_messages import Address, Lease, LeaseReport, Recall, Summary, WantRecall

from . import state
from .coordinator import Coordinator, Event, given, pages_of
from .ledger import Outcome, Pages, modelled
from .state import NO_STORE, GateReply, Job, Leasing, Message, Node, Rank, World

_ROOT = 0


class _Values:
    """Gives each distinct object of the product's a number, so that states can be compared."""

    def __init__(self) -> None:
        self._objects: list[object] = []
        self._numbers: dict[str, int] = {}

    def __getitem__(self, number: int):
        return self._objects[number]

    def number(self, value: object) -> int:
        # Clocks only decide when to ask for a recall, which the model may do at any time.
        key = type(value), [field for field in vars(value).items() if not isinstance(field[1], float)]
        if (number := self._numbers.setdefault(repr(key), len(self._objects))) == len(self._objects):
            self._objects.append(value)
        return number


class _Port:
    """Stands in for a link, the trainer or the peers of a `TreeBarrier`, and notes what that sends."""

    def __init__(self, to: int | str, sent: list[tuple[int | str, object]]) -> None:
        self._to, self._sent, self.shared = to, sent, SimpleNamespace(epoch=0)

    def __repr__(self) -> str:
        return f"to {self._to}"

    def __deepcopy__(self, memo: object) -> "_Port":
        return self

    def connect(self, parent: Address) -> None:
        pass

    def send(self, *arguments: object) -> None:
        self._sent.append((self._to, arguments[-1]))


class Cluster(Coordinator):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._values, self._sent = _Values(), []
        self._ports = {
            to: _Port(to, self._sent) for to in ("proxy", "parent", "coordinator", *range(job.ranks))
        }
        self._modelled: dict[str, Message] = {}
        for name in ("_at_barrier", "_at_recall", "_finish"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def start(self) -> World:
        job, ports, ranks = self._job, self._ports, []
        for number in range(job.ranks):
            barrier = job.tree_barrier({number: ports["proxy"]}, ports["parent"], ports["coordinator"].send)
            ranks.append(Rank(node=Node(self._values.number(barrier)), is_still_heard=True))
        leasing = Leasing(self._values.number(job.recall()))
        return World(tuple(ranks), job.faults, job.give_ups, recalls=job.recalls, leasing=leasing)

    def events(self, world: World) -> Iterator[Event]:
        recall = self._values[world.leasing.recall]
        for number, rank in enumerate(world.ranks):
            yield from ((number, label, after) for label, after in self._agent_events(world, number))
            if queue := rank.node.to_coordinator:
                for label, after in self._from_agent(
                    _with_node(world, number, to_coordinator=queue[1:]), number, queue[0]
                ):
                    yield number, f"is heard: {self._name(queue[0])}{label}", after
            if not (world.leasing.lease or recall.is_holding):
                yield from self._review(world, number)
        if world.leasing.lease and world.recalls:
            yield None, "recalls the lease", self._recall(world._replace(recalls=world.recalls - 1))
        if world.phase == state.FREEZING:
            if recall.is_settled:
                yield (
                    None,
                    "orders the aborts",
                    _to_all(world._replace(phase=state.AWAITING_REPORTS), Message("Abort")),
                )
        elif not any(rank.node.to_coordinator or rank.node.from_coordinator for rank in world.ranks):
            yield from self._lead(world)

    def _name(self, item: object) -> str:
        item = self._values[item] if isinstance(item, int) else item
        return getattr(item, "kind", type(item).__name__)

    # The agents.

    def _agent_events(self, world: World, number: int) -> Iterator[tuple[str, World]]:
        rank = world.ranks[number]
        node = rank.node
        if rank.at == state.DEAD:
            # NVML may tell of it ahead of the proxy's last messages, which are then never read.
            fresh = world.with_rank(number, rank._replace(at=state.STOPPED, outbox=(), restarted=True))
            yield "is found dead and replaced", _put(fresh, number, "to_coordinator", Message("Failed(kill)"))
        if rank.outbox and not _is_gathered(rank.outbox[0], node.epoch):
            read = world.with_rank(number, rank._replace(outbox=rank.outbox[1:]))
            yield f"is read by its agent: {rank.outbox[0].kind}", self._call(read, number, rank.outbox[0])
        if queue := node.from_coordinator:
            taken = _with_node(world, number, from_coordinator=queue[1:])
            yield f"gets from the coordinator: {self._name(queue[0])}", self._obey(taken, number, queue[0])
        if queue := node.from_parent:
            yield (
                "hears that the gate is open",
                self._call(_with_node(world, number, from_parent=queue[1:]), number, queue[0]),
            )
        if queue := node.to_parent:
            yield (
                "is counted by the root",
                self._call(_with_node(world, number, to_parent=queue[1:]), _ROOT, queue[0], number),
            )

    def _obey(self, world: World, number: int, order: Message | GateReply | int) -> World:
        rank = world.ranks[number]
        if isinstance(order, GateReply):
            return world.with_rank(number, given(rank, order))
        if isinstance(order, Message) and order.kind == "Abort":
            return world.with_rank(number, rank._replace(told_to_abort=rank.at != state.DEAD))
        if isinstance(order, Message):  # a Freeze
            node = rank.node._replace(epoch=order.epoch)
            world = world.with_rank(
                number, rank._replace(frozen=True, caught_up=False, told_to_abort=False, node=node)
            )
        return self._call(world, number, order)

    def _call(self, world: World, number: int, item: Message | int, child: int = 0) -> World:
        """Gives a message to a node's barrier, and puts on the links what that sends."""
        node = world.ranks[number].node
        barrier, sent = self._at_barrier(node.barrier, number, node.epoch, item, child)
        world = _with_node(world, number, barrier=barrier)
        for to, message in sent:
            if to == "proxy":
                world = world.with_rank(number, given(world.ranks[number], message))
            elif isinstance(to, int):
                world = _put(world, to, "from_parent", message)
            else:
                world = _put(world, number, f"to_{to}", message)
        return world

    def _at_barrier(self, barrier_number: int, number: int, epoch: int, item: Message | int, child: int):
        barrier, tell = copy.deepcopy(self._values[barrier_number]), self._ports["coordinator"].send
        self._ports["proxy"].shared.epoch = epoch
        self._sent.clear()
        match self._values[item] if isinstance(item, int) else item:
            case Lease() as lease:
                barrier.begin(lease)
            case Recall(round_):
                tell(dataclasses.replace(barrier.end(round_), age=0.0))
            case Summary() as summary:
                barrier.on_summary(self._ports[child], summary)
            case cluster_messages.Opened() as opened:
                barrier.on_opened(opened)
            case Message("Freeze"):
                barrier.fence(number)
            case message:
                real = self._ledger.real(message)
                self._modelled[repr(real)] = message
                if not barrier.take(number, message.epoch, real):
                    tell(message)
        return self._values.number(barrier), tuple((to, self._hashable(each)) for to, each in self._sent)

    def _hashable(self, message: object) -> Message | GateReply | int:
        if isinstance(message, messages.GateReply):
            return modelled(message)
        return message if isinstance(message, Message) else self._values.number(message)

    # The coordinator.

    def _from_agent(self, world: World, number: int, item: Message | int) -> Iterator[tuple[str, World]]:
        if isinstance(item, Message):
            yield from self._hear_unless_held(world, number, item, may_lease=True)
        elif isinstance(message := self._values[item], WantRecall):
            yield "", self._recall(world) if message.lease == world.leasing.lease else world
        else:
            assert isinstance(message, LeaseReport)
            world, is_last = self._ask(world, "on_report", number, item)
            yield from (("", after) for after in (self._catch_up(world) if is_last else [world]))

    def _hear_unless_held(self, world: World, number: int, message: Message, may_lease: bool):
        world, is_held = self._ask(world, "holds", (number, message.epoch, message))
        if is_held:
            yield ", and is held", world
        elif message.epoch != world.leasing.epoch and message.kind not in ("Seal", "Failed(kill)"):
            yield ", of an old epoch", world
        elif message.kind != "Arrival":
            yield from self._hear(world, number, message)
        else:
            for outcome in self._ledger.receive(pages_of(world), number, message):
                is_leased = may_lease and self._may_lease(world, outcome)
                after = self._apply(self._grant(world, message.step) if is_leased else world, outcome)
                yield outcome.label + ", with a lease" * is_leased, after

    def _may_lease(self, world: World, outcome: Outcome) -> bool:
        is_routine = [reply for _, reply in outcome.replies] == [GateReply(True, NO_STORE)] * self._job.ranks
        is_busy = world.phase != state.RUNNING or not self._values[world.leasing.recall].is_settled
        return is_routine and not is_busy and not any(map(self._ledger.is_saving, outcome.pages))

    def _grant(self, world: World, step: int) -> World:
        until = self._job.until_step if step < (self._job.until_step or 0) else None
        for number in range(self._job.ranks):
            parent, children = (None, self._job.ranks - 1) if number == _ROOT else (Address("", 1), 0)
            lease = Lease(step, {number: messages.GateReply(True)}, {}, until, parent, children)
            world = _put(world, number, "from_coordinator", self._values.number(lease))
        return _with_leasing(world, lease=step)

    def _send(self, rank: Rank, reply: GateReply) -> Rank:
        return rank._replace(node=rank.node._replace(from_coordinator=(*rank.node.from_coordinator, reply)))

    def _freeze(self, world: World) -> World:
        epoch = world.leasing.epoch + 1
        world = _to_all(_with_leasing(world, epoch=epoch), Message("Freeze", epoch=epoch))
        return self._recall(self._hear_last(world._replace(phase=state.FREEZING)))

    def _recall(self, world: World) -> World:
        if world.leasing.lease:
            world, _ = self._ask(_with_leasing(world, lease=0), "start_holding")
        world, recall = self._ask(world, "begin", range(self._job.ranks))
        return _to_all(world, self._values.number(recall))

    def _catch_up(self, world: World) -> list[World]:
        recall, outcome, unheard = self._finish(world.leasing.recall, pages_of(world))
        worlds = [self._apply(_with_leasing(world, recall=recall), outcome)]
        for number, message in unheard:
            worlds = [
                after for each in worlds for _, after in self._hear_unless_held(each, number, message, False)
            ]
        return worlds

    def _finish(self, recall_number: int, pages: Pages):
        recall, gate = copy.deepcopy(self._values[recall_number]), self._ledger.gate(pages)
        recalled = recall.finish(gate)
        replies = tuple((number, modelled(reply)) for number, reply in recalled.replies.items())
        unheard = [
            (number, self._modelled.get(repr(message), message)._replace(epoch=epoch))
            for number, epoch, message in recalled.unheard
        ]
        return self._values.number(recall), Outcome("", self._ledger.pages(gate), replies), unheard

    def _ask(self, world: World, method: str, *arguments: object):
        """Calls a method of the `Recalls`."""
        recall, result = self._at_recall(world.leasing.recall, method, arguments)
        return _with_leasing(world, recall=recall), result

    def _at_recall(self, recall_number: int, method: str, arguments: tuple):
        recall = copy.deepcopy(self._values[recall_number])
        if method == "on_report":
            arguments = arguments[0], self._values[arguments[1]]
        result = getattr(recall, method)(*arguments)
        return self._values.number(recall), result


def _is_gathered(message: Message, epoch: int) -> bool:
    """Such messages are read only once all are there."""
    return message.kind in ("Report", "Restored") and message.epoch == epoch


def _with_leasing(world: World, **changes: int) -> World:
    return world._replace(leasing=world.leasing._replace(**changes))


def _with_node(world: World, number: int, **changes: object) -> World:
    rank = world.ranks[number]
    return world.with_rank(number, rank._replace(node=rank.node._replace(**changes)))


def _put(world: World, number: int, link: str, item: object) -> World:
    return _with_node(world, number, **{link: (*getattr(world.ranks[number].node, link), item)})


def _to_all(world: World, order: Message | int) -> World:
    for number in range(len(world.ranks)):
        world = _put(world, number, "from_coordinator", order)
    return world
