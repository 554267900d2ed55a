"""Messages as bytes: four that name the kind, then the fields in MessagePack. Decoding checks all types."""

import struct
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from mulligan.errors import MulliganError
from mulligan.protocol.shapes import Packed, compiled, shape_of

__all__ = ["Codec", "Malformed", "Packed"]

_TAG_BYTES = 4
_BAD_DATA = msgspec.MsgspecError, struct.error, ValueError, TypeError, LookupError, RecursionError


class Malformed(MulliganError):
    """These bytes are no message of a kind that the codec knows."""


class Codec:
    """For these dataclasses, and None. The other side may list more kinds or fewer, and in any order."""

    def __init__(self, kinds: Iterable[type]) -> None:
        self._encode = msgspec.msgpack.Encoder().encode
        self._packers: dict[type, tuple[bytes, Callable[[Any], Any]]] = {}
        self._unpackers: dict[bytes, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {}
        for kind in {types.NoneType, *kinds}:
            shape = shape_of(kind)
            tag = zlib.crc32(f"{kind.__module__}.{kind.__qualname__}".encode()).to_bytes(_TAG_BYTES, "little")
            if tag in self._unpackers:
                raise TypeError(f"{kind.__name__} and {self._unpackers[tag][0]} have one tag; rename either")
            self._packers[kind] = tag, compiled(shape.flatten)
            decode = msgspec.msgpack.Decoder(shape.plain).decode
            self._unpackers[tag] = kind.__name__, decode, compiled(shape.restore)

    def pack(self, message: object) -> Packed:
        """What is packed already stays as it is."""
        return message if isinstance(message, Packed) else Packed(self.encode(message))

    def unpack(self, packed: Packed) -> object:
        return self.decode(packed.data)

    def encode(self, message: object) -> bytes:
        if isinstance(message, Packed):
            return message.data
        packer = self._packers.get(type(message))
        if packer is None:
            raise TypeError(f"{type(message).__name__} is not among the codec's kinds")
        tag, flatten = packer
        return tag + self._encode(flatten(message))

    def decode(self, data: bytes) -> object:
        unpacker = self._unpackers.get(data[:_TAG_BYTES])
        if unpacker is None:
            raise Malformed(
                "a message is of an unknown kind; do all nodes have the same version of Mulligan?"
            )
        name, decode, restore = unpacker
        try:
            return restore(decode(memoryview(data)[_TAG_BYTES:]))
        except _BAD_DATA as error:
            raise Malformed(f"a message of the kind {name} is malformed: {error}") from None
