"""What the library and the fabric say to each other. It mirrors `simulator/communicators.h`."""

import socket
import struct
from typing import NamedTuple

REQUEST, REPLY, ID = struct.Struct("<12q"), struct.Struct("<4q"), struct.Struct("<II16s48s56s")
MAKE_ID, JOIN, SPLIT, CONNECT, POST, LEAVE, ABORT = range(7)
READY, CONNECTED, DONE, FAILED = range(4)
SYSTEM_ERROR, INVALID_USAGE, REMOTE_ERROR = 2, 5, 6
NO_COLOR = -1


class UniqueId(NamedTuple):
    token: bytes
    machine: bytes
    port: int  # 0 if the machine is on no network
    addresses: list[str]

    @classmethod
    def unpack(cls, data: bytes) -> "UniqueId":
        _, port, token, machine, packed = ID.unpack(data)
        addresses = [socket.inet_ntoa(each) for (each,) in struct.iter_unpack("4s", packed) if any(each)]
        return cls(token, machine.rstrip(b"\0"), port & 0xFFFF, addresses)


def reply(verb: int, *values: int) -> bytes:
    return REPLY.pack(verb, *values, *[0] * (3 - len(values)))
