"""Reserves the range of device addresses. The driver takes an address as a hint, and may refuse a size.

A trainer's first proxy looks for a range that the driver grants, while the shim waits. Every later proxy must
get that same range, which the channel keeps through recoveries and checkpoints.
"""

import mmap
from collections.abc import Iterator

from mulligan._native import ffi, lib
from mulligan.protocol import messages
from mulligan.protocol.channel import ARENA_BYTES, DamagedLog, address_of, map_file, pointer, unmap
from mulligan.proxy.vendor import Failure, VendorError, call, result, state

# Linux puts programs above 85 TiB, and their heaps and mappings higher still.
BASES = tuple(tebibytes << 40 for tebibytes in (32, 40, 48, 56, 16, 24, 64, 72, 8))
_SIZES = tuple(ARENA_BYTES >> halvings for halvings in range(13))  # down to 1 GiB
_TRIES = 3  # so that one miss by chance does not set a rank's addresses apart from the others'
_MAP_FAILED = 2**64 - 1


def candidates(proposed: int) -> Iterator[tuple[int, int]]:
    """Addresses and sizes, best first."""
    for size in _SIZES:
        for base in dict.fromkeys((proposed, *BASES)):
            yield from [(base, size)] * _TRIES


def _take(base: int, size: int) -> str:
    """Reserves the range, and the one for pinned memory after it. Or reserves neither, and returns why."""
    try:
        got = result("uint64_t", "cuMemAddressReserve", size, lib.MG_GRANULE, base, 0)
    except VendorError as error:
        return str(error)
    if got != base:
        call("cuMemAddressFree", got, size)
        return f"the driver gave the address {got:#x} in place of {base:#x}"
    wanted, flags = base + ARENA_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    blocked = address_of(lib.mmap(pointer(wanted), ARENA_BYTES, 0, flags, -1, 0))
    if blocked == wanted:
        return ""
    if blocked != _MAP_FAILED:
        unmap(blocked, ARENA_BYTES)
    call("cuMemAddressFree", got, size)
    return f"the addresses from {wanted:#x} on are not free"


def _choose() -> tuple[int, int]:
    reasons = []
    for base, size in candidates(state.arena):
        if not (reason := _take(base, size)):
            return base, size
        reasons.append(reason)
    raise Failure(messages.AddressRefused(f"{reasons[0]}, and no other address or smaller range was granted"))


def reserve(pinned_file: int) -> None:
    """First thing in a proxy, while the range is most likely to be free."""
    shared = state.channel
    base, size = state.arena, shared.arena_bytes
    if not size and not shared.tail:
        base, size = _choose()
        state.arena, shared.arena, shared.pinned = base, base, base + ARENA_BYTES
    elif base % ARENA_BYTES or shared.pinned != base + ARENA_BYTES or size not in _SIZES:
        raise DamagedLog(None, "its device addresses are not the trainer's")
    elif reason := _take(base, size):
        raise Failure(messages.AddressRefused(reason))
    state.pinned = ffi.cast("char *", map_file(pinned_file, ARENA_BYTES))
    shared.arena_bytes = size  # last, because the shim goes on when it sees this
