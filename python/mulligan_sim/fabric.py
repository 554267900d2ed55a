"""The network between the GPUs: one process that introduces NCCL's ranks and matches their operations."""

import contextlib
import os
import random
import secrets
import selectors
import socket
import struct
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field

from mulligan_sim import collectives, sockets
from mulligan_sim.collectives import Kind, Part
from mulligan_sim.memory import Memory

# These mirror simulator/communicators.h.
_REQUEST, _REPLY = struct.Struct("<12q"), struct.Struct("<4q")
_MAKE_ID, _JOIN, _SPLIT, _CONNECT, _POST, _LEAVE, _ABORT = range(7)
_READY, _CONNECTED, _DONE, _FAILED = range(4)
_SYSTEM_ERROR, _INVALID_USAGE, _REMOTE_ERROR = 2, 5, 6
_NO_COLOR = -1


@dataclass(eq=False)
class _Client:
    """A connection: one rank of one communicator, or a process that makes unique ids."""

    connection: socket.socket
    memory: Memory | None = None
    communicator: "_Communicator | None" = None
    rank: int = -1
    gpu: int = 0
    connecting: bool = False
    fate: str | None = None  # of operations that need a rank that was lost
    # Its collectives, sends and receives that have no partner yet; the last two by peer.
    collectives: deque[Part] = field(default_factory=deque)
    sends: dict[int, deque[Part]] = field(default_factory=lambda: defaultdict(deque))
    receives: dict[int, deque[Part]] = field(default_factory=lambda: defaultdict(deque))

    def tell(self, verb: int, *values: int) -> None:
        with contextlib.suppress(OSError):  # the selector is about to report its end
            self.connection.sendall(_REPLY.pack(verb, *values, *[0] * (3 - len(values))))


@dataclass(eq=False)
class _Communicator:
    size: int
    members: dict[int, _Client] = field(default_factory=dict)
    ready: bool = False
    connected: bool = False
    broken: bool = False
    # By the split's number, then by rank: color, key and the new communicator's connection.
    splits: dict[int, dict[int, tuple[int, int, _Client]]] = field(default_factory=dict)


class _Fabric:
    def __init__(self) -> None:
        seed = os.environ.get("MULLIGAN_SIM_SEED", "0")
        self._dice = None if seed == "off" else random.Random(seed)
        self._makers: dict[int, _Client] = {}  # of the ids that are still good
        self._forming: dict[int, _Communicator] = {}
        self._formed: weakref.WeakValueDictionary[int, _Communicator] = weakref.WeakValueDictionary()
        self._memories: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()

    def attend(self, client: _Client) -> bool:
        """Handles the client's next request, and says whether it may have more."""
        try:
            verb, *values = _REQUEST.unpack(sockets.receive(client.connection, _REQUEST.size))
            if verb == _JOIN or (verb == _SPLIT and values[3] != _NO_COLOR):
                client.memory = self._map(sockets.receive_file(client.connection))
        except (EOFError, ConnectionError):
            self._remove(client, None)
            return False
        if verb in (_LEAVE, _ABORT):
            self._remove(client, verb)
            return False
        if verb == _MAKE_ID:
            self._makers[values[0]] = client
            client.tell(_READY)
        elif verb == _JOIN:
            self._join(client, *values[:4])
        elif verb == _SPLIT:
            self._split(client, *values[:5])
        elif verb == _CONNECT:
            client.connecting = True
            self._connect(client)
        else:
            assert client.memory is not None
            self._post(client, Part._make((client.memory, *values[:9], client.gpu)))
        if client.fate:
            self._meet_fate(client)
        return True

    def _map(self, file: int) -> Memory:
        """A process's communicators share one mapping, which takes 4.25 TiB of address space."""
        identity = os.fstat(file).st_ino
        memory = self._memories.get(identity)
        if memory is None:
            memory = self._memories[identity] = Memory(file)
        else:
            os.close(file)
        return memory

    def _join(self, client: _Client, token: int, rank: int, size: int, gpu: int) -> None:
        if token not in self._makers:
            client.tell(_FAILED, _SYSTEM_ERROR)
            return
        communicator = self._forming.setdefault(token, _Communicator(size))
        members = communicator.members
        client.gpu = gpu
        if size != communicator.size or rank in members or any(m.gpu == gpu for m in members.values()):
            communicator.broken = True
            for member in (client, *members.values()):
                member.tell(_FAILED, _INVALID_USAGE)
        elif communicator.broken:
            client.tell(_FAILED, _REMOTE_ERROR)
        else:
            client.communicator, client.rank, members[rank] = communicator, rank, client
            if len(members) == size:
                del self._makers[token], self._forming[token]
                self._announce(communicator)

    def _announce(self, communicator: _Communicator) -> None:
        token = secrets.randbits(63)
        self._formed[token] = communicator
        communicator.ready = True
        for rank, member in communicator.members.items():
            member.tell(_READY, rank, communicator.size, token)

    def _split(self, client: _Client, token: int, rank: int, number: int, color: int, key: int) -> None:
        parent = self._formed.get(token)
        if parent is None or parent.broken:
            client.tell(_FAILED, _REMOTE_ERROR)
            return
        entries = parent.splits.setdefault(number, {})
        entries[rank] = (color, key, client)
        if len(entries) < parent.size:
            return
        del parent.splits[number]
        for shade in {entry[0] for entry in entries.values()} - {_NO_COLOR}:
            order = sorted((entry[1], old) for old, entry in entries.items() if entry[0] == shade)
            child = _Communicator(len(order), {new: entries[old][2] for new, (_, old) in enumerate(order)})
            for new, member in child.members.items():
                member.communicator, member.rank = child, new
            self._announce(child)

    @staticmethod
    def _connect(client: _Client) -> None:
        assert client.communicator is not None
        members = client.communicator.members.values()
        if sum(member.connecting for member in members) == client.communicator.size:
            client.communicator.connected = True
            for member in members:
                member.tell(_CONNECTED)

    def _post(self, client: _Client, part: Part) -> None:
        communicator = client.communicator
        assert communicator is not None
        if part.kind == Kind.SEND:
            client.sends[part.root].append(part)
            self._match_pair(client, communicator.members.get(part.root))
        elif part.kind == Kind.RECEIVE:
            client.receives[part.root].append(part)
            self._match_pair(communicator.members.get(part.root), client)
        else:
            client.collectives.append(part)
            self._match_collectives(communicator)

    @staticmethod
    def _match_pair(sender: _Client | None, receiver: _Client | None) -> None:
        if sender is None or receiver is None:
            return
        sends, receives = sender.sends[receiver.rank], receiver.receives[sender.rank]
        while sends and receives and sends[0].size == receives[0].size:
            send, receive = sends.popleft(), receives.popleft()
            receive.received().copy_(send.sent())
            sender.tell(_DONE, send.ticket)
            receiver.tell(_DONE, receive.ticket)

    @staticmethod
    def _match_collectives(communicator: _Communicator) -> None:
        if len(communicator.members) < communicator.size:
            return
        members = [communicator.members[rank] for rank in range(communicator.size)]
        while all(member.collectives for member in members):
            parts = [member.collectives[0] for member in members]
            if len({part.signature for part in parts}) > 1:
                return  # mismatched collectives hang
            collectives.perform(parts)
            for member in members:
                member.tell(_DONE, member.collectives.popleft().ticket)

    def _remove(self, client: _Client, farewell: int | None) -> None:
        for token in [token for token, maker in self._makers.items() if maker is client]:
            del self._makers[token]
            for member in self._forming.pop(token, _Communicator(0)).members.values():
                member.tell(_FAILED, _REMOTE_ERROR)
        communicator = client.communicator
        # Its memory must go now, not when a collection finds the cycles.
        client.memory = client.communicator = None
        for waiting in (client.collectives, client.sends, client.receives):
            waiting.clear()
        if communicator is None:
            return
        del communicator.members[client.rank]
        if farewell == _LEAVE:
            return
        communicator.broken = True
        fates = ("told", "hangs", "garbage") if farewell == _ABORT else ("told", "hangs")
        for peer in communicator.members.values():
            peer.fate = peer.fate or (self._dice.choice(fates) if self._dice else "told")
            self._meet_fate(peer)
        for entries in communicator.splits.values():
            for _, _, child in entries.values():
                child.tell(_FAILED, _REMOTE_ERROR)

    @staticmethod
    def _meet_fate(client: _Client) -> None:
        """A rank that needs a lost peer is told, or hangs, or after an abort goes on with garbage."""
        communicator = client.communicator
        assert communicator is not None
        queues = [client.collectives]
        for by_peer in (client.sends, client.receives):
            queues += [queue for rank, queue in by_peer.items() if rank not in communicator.members]
        setting_up = not communicator.ready or (client.connecting and not communicator.connected)
        if client.fate == "garbage" and not setting_up:
            for queue in queues:
                while queue:
                    queue[0].spoil(client.rank, communicator.size)
                    client.tell(_DONE, queue.popleft().ticket)
        elif client.fate != "hangs" and (setting_up or any(queues)):
            client.tell(_FAILED, _REMOTE_ERROR)


def serve(listener: socket.socket) -> None:
    fabric = _Fabric()
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.data is None:
                connection = sockets.accept(listener)
                selector.register(connection, selectors.EVENT_READ, _Client(connection))
            elif not fabric.attend(key.data):
                selector.unregister(key.fileobj)
                key.data.connection.close()
