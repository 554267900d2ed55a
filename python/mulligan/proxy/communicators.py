"""The script's communicators. A first build and a rebuild take the same path, so they give the same bits."""

import dataclasses
import os
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from mulligan._native import ffi, lib
from mulligan.errors import say
from mulligan.protocol import messages
from mulligan.protocol.channel import DamagedLog, pointer, read_count, trailer
from mulligan.protocol.points import Communicator, Count
from mulligan.proxy import nccl
from mulligan.proxy.device_kernels import DeviceKernels
from mulligan.proxy.loop import Loop
from mulligan.proxy.vendor import VendorError, state

_ABORT_GRACE_SECONDS = 1.0


def _settings(record: Any) -> tuple[str, ...]:
    settings = tuple(os.fsdecode(text) for text in trailer(record).split(b"\0") if text)
    if not all(each.startswith(("NCCL_", "config.")) and "=" in each for each in settings):
        raise DamagedLog(state.cursor, "a communicator's settings are malformed")
    return settings


def _publish_count(slot: int, count: Count) -> None:
    shared = state.channel.comms[slot]
    shared.collectives, shared.balance = count.collectives, count.balance
    shared.exchanges = count.exchanges + (0,) * (lib.MG_MAX_PEERS - len(count.exchanges))


def _is_refused(slot: int) -> bool:
    """A replay finds a refusal in the channel, and does not ask again."""
    return bool(state.channel.comms[slot].error == lib.ncclRemoteError)


class Communicators:
    def __init__(self, loop: Loop, device_kernels: DeviceKernels) -> None:
        self._loop = loop
        self.nccl = nccl.Nccl(loop, device_kernels)
        self._connections: dict[int, Any] = {}  # the dispatch loop writes them
        self._known: dict[int, Communicator] = {}
        self._held: dict[int, tuple[int, Communicator]] = {}
        """By slot: NCCL's communicator, and what it was made as. The link's thread reads copies of this.

        From a freeze until its aborts none may leave, because the other members may be told to keep it.
        """
        self._is_decided = threading.Event()
        """Whether the last freeze's aborts have begun."""

    def table(self) -> dict[int, Communicator]:
        """The communicators as of the cursor."""
        counts = state.channel.comms
        return {
            slot: dataclasses.replace(
                known,
                count=read_count(counts[slot]),
                connections=bytes(ffi.buffer(self._connections[slot])).rstrip(b"\0"),
            )
            for slot, known in self._known.items()
        }

    @property
    def has_peers(self) -> bool:
        return any(known.count.size > 1 and not known.is_local for known in self._known.values())

    def init_all(self, record: Any) -> None:
        count, name = Count(record.size, 0, 0), f"local {record.comm}"
        for rank in range(record.size):
            member = Communicator(name, rank, record.devices[rank], _settings(record), count, is_local=True)
            self._known[record.comm + rank] = member
            self._publish(record.comm + rank, member)
        self._build_local(name)

    def init(self, record: Any) -> None:
        name = f"{record.name[0]:016x}{record.name[1]:016x}"
        self._create(record, name, record.rank, record.size)

    def split(self, record: Any) -> None:
        parent, counts = self._named(record.parent), state.channel.comms[record.parent]
        counts.collectives += 1
        if _is_refused(record.comm):
            return
        name, order = f"{parent.name}/{counts.collectives}", (record.color, record.key)
        self._loop.link.send(messages.Join(name, parent.rank, parent.count.size, split=order))
        if (joined := self._loop.reply(messages.Joined)).is_refused:
            state.channel.comms[record.comm].error = lib.ncclRemoteError
        elif joined.size:
            self._create(record, joined.name, joined.rank, joined.size)

    def end(self, record: Any) -> None:
        slot, known = record.comm, self._named(record.comm)
        if slot in self._held:
            with nccl.unfrozen():
                real, _ = self._held.pop(slot)
            try:
                if record.aborted:
                    self._loop.run(state.cursor, lib.MG_UNTIL_DRAINED, _ABORT_GRACE_SECONDS)
                else:
                    self._loop.drain()
            finally:
                lib.mg_set_comm(slot, ffi.NULL)
            if lib.mg_device_is_idle():
                self.nccl.close(real)
            else:
                reason = "the script aborted a collective that was still running"
                self._loop.link.send(messages.Unreplayable(reason))
                self.nccl.abort(real)
        self._known[slot] = dataclasses.replace(known, ended=True)

    def rewind(self, table: Mapping[int, Communicator]) -> None:
        for slot in self._known.keys() - table.keys():
            # The trainer goes on reading the rank and size of one that a replay has yet to make again.
            _publish_count(slot, Count(0, 0, 0))
        self._known = dict(table)
        for slot, known in table.items():
            self._publish(slot, known)

    def rebuild(
        self,
        names: Container[str],
        own: Sequence[Communicator],
        while_making: Iterable[None],
        while_connecting: Callable[[], None],
    ) -> list[int]:
        """Builds those that the freeze has not left, and with them the proxy's `own`, which it returns."""
        wanted = {slot: each for slot, each in sorted(self._known.items()) if each.name in names}
        wanted = {slot: each for slot, each in wanted.items() if not each.is_local}
        with nccl.unfrozen():
            surplus = [self._release(slot) for slot in self._held.keys() - wanted.keys()]
        missing = [(each, slot) for slot, each in wanted.items() if slot not in self._held]
        reals = self.nccl.make([*missing, *((each, None) for each in own)], while_making)
        for (_, slot), real in zip(missing, reals, strict=False):
            self._hold(slot, real)
        for name in {known.name for known in self._known.values() if known.is_local and not known.ended}:
            self._build_local(name)
        if self._known:
            nccl.set_environment(self._latest)
        # Also those that were left, whose last replay may have been cut short of their later connections.
        members = {self._held[slot][0]: each for slot, each in wanted.items()}
        self.nccl.connect(members | dict(zip(reals[len(missing) :], own, strict=True)), while_connecting)
        for real in surplus:  # the replay makes them again
            self.nccl.close(real)
        return reals[len(missing) :]

    def pair(self, name: str, is_sender: bool, device: int) -> Communicator:
        """For the proxy's own messages, from rank 0 to rank 1, in the script's latest environment."""
        connections = bytes([1 << (3 if is_sender else 2)])  # see `mg_track_connections`
        settings, count = nccl.environment_of(self._latest), Count(2, 0, 0)
        return Communicator(name, int(not is_sender), device, settings, count, connections=connections)

    def on_freeze(self, order: messages.Abort | messages.Keep) -> None:
        """Runs in the link's thread."""
        if isinstance(order, messages.Abort) and order.spared:
            self._is_decided.clear()
            self._loop.link.send(messages.Issued(self._issued(order.spared)), epoch=order.epoch)
            return
        kept = order.names if isinstance(order, messages.Keep) else ()
        self.nccl.abort_all_but({real for real, member in self._held.copy().values() if member.name in kept})
        self._is_decided.set()

    def await_aborts(self) -> None:
        self._is_decided.wait()
        left = self.nccl.await_aborts()
        for slot in [slot for slot, (real, _) in self._held.items() if real not in left]:
            self._release(slot)

    @property
    def _latest(self) -> Communicator:
        return self._known[max(self._known)]

    def _issued(self, names: Container[str]) -> dict[str, Count]:
        if self._loop.rejections:  # NCCL drops a whole group for one call that it rejects
            return {}
        with nccl.locked():
            return {
                member.name: Count(member.count.size, issued.collectives, issued.balance)
                for slot, (real, member) in self._held.copy().items()
                if member.name in names and self.nccl.is_sound(real) and (issued := lib.mg_issued_on(slot))
            }

    def _named(self, slot: int) -> Communicator:
        if slot not in self._known:
            raise DamagedLog(state.cursor, f"there is no communicator {slot}")
        return self._known[slot]

    def _create(self, record: Any, name: str, rank: int, size: int) -> None:
        slot, count = record.comm, Count(size, 0, 0)
        member = self._known[slot] = Communicator(name, rank, record.record.device, _settings(record), count)
        self._publish(slot, member)
        try:
            if not _is_refused(slot):
                self._hold(slot, *self.nccl.make([(member, slot)]))
                return
        except nccl.Refused:
            state.channel.comms[slot].error = lib.ncclRemoteError
        except VendorError as error:
            if not error.is_misuse:
                raise
            if state.cursor >= state.channel.reached:
                say(f"NCCL would not make a communicator ({error}); does each rank have a GPU of its own?")
            state.channel.comms[slot].error = error.code
        self._known[slot] = dataclasses.replace(member, ended=True)

    def _build_local(self, name: str) -> None:
        members = {slot: known for slot, known in self._known.items() if known.name == name}
        for slot, real in zip(members, self.nccl.make_local(list(members.values())), strict=True):
            self._hold(slot, real)

    def _hold(self, slot: int, real: int) -> None:
        lib.mg_issued_on(slot)[0] = 0, 0
        lib.mg_set_comm(slot, pointer(real))
        self._held[slot] = real, self._known[slot]

    def _release(self, slot: int) -> int:
        lib.mg_set_comm(slot, ffi.NULL)
        return self._held.pop(slot)[0]

    def _publish(self, slot: int, known: Communicator) -> None:
        _publish_count(slot, known.count)
        state.channel.comms[slot].rank, state.channel.comms[slot].size = known.rank, known.count.size
        bits = ffi.new("uint8_t[]", known.count.size // 4 + 1)
        ffi.memmove(bits, known.connections, len(known.connections))
        lib.mg_track_connections(slot, bits, len(bits))
        self._connections[slot] = bits
