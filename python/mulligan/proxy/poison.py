"""What validation fills the device with, and how it knows memory that a step never wrote."""

from collections.abc import Collection

from mulligan.protocol.points import Block

DEAD = 0xFF  # NaN in every float type, and -1 in every signed integer
FREE = 0xFE  # another, so that a copy of dead memory does not pass for unwritten
_PAGE = 4096


def _fill(address: int, size: int, dead: Collection[Block], free: int) -> bytearray:
    fill = bytearray([free]) * size
    for block in dead:
        start, end = max(block.address - address, 0), min(block.address + block.bytes - address, size)
        if start < end:
            fill[start:end] = bytes([DEAD]) * (end - start)
    return fill


def is_merely_unwritten(
    address: int, true: bytes, replayed: bytes, dead: Collection[Block], free: int = FREE
) -> bool:
    """Whether a block differs only where it still holds the poison that was put there.

    A tensor need not fill its block: `mse_loss` returns one number in a block as large as its input.
    """
    fill = _fill(address, len(true), dead, free)
    for start in range(0, len(true), _PAGE):
        wanted, found, poison = (each[start : start + _PAGE] for each in (true, replayed, fill))
        if found not in (wanted, poison) and any(
            byte not in allowed for byte, *allowed in zip(found, wanted, poison, strict=True)
        ):
            return False
    return True
