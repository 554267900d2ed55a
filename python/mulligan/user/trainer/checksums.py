"""Checksums of blocks, computed where the blocks are. Integer sums are the same on every device.

The bytes are laid out in rows, and the sum of each row and of each column is mixed with its position. A
change goes unseen only if it cancels in its rows and in its columns.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from mulligan.host.memory import MIB
from mulligan.user.trainer.packing import Packed

_WORDS = 512
_ROW_BYTES = 8 * _WORDS
# Smaller blocks are gathered first, since a copy costs less than kernels of their own.
_LARGE_BYTES = 4 * MIB
_BATCH_BYTES = 32 * MIB
_ODD = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)


def of_state(packed: Packed, fetch: Callable[[Sequence[Tensor]], Sequence[bytes]]) -> str:
    """In two parts, for the skeleton and for the tensors. `fetch` brings blocks to the host."""
    groups = (
        [block for block, on_gpu in zip(packed.blocks, packed.on_gpu, strict=True) if on_gpu == wanted]
        for wanted in (True, False)
    )
    tensors = b"".join(fetch([_checksum(blocks) for blocks in groups]))
    return f"{of_skeleton(packed)}-{tensors.hex()}"


def of_skeleton(packed: Packed) -> str:
    return hashlib.sha256(packed.skeleton).hexdigest()[:16]


def have_same_tensors(first: str, second: str) -> bool:
    return first.partition("-")[2] == second.partition("-")[2]


def _checksum(blocks: Sequence[Tensor]) -> Tensor:
    sums = []
    for piece in _whole_rows(blocks):
        aligned = piece if piece.storage_offset() % 8 == 0 else piece.clone()
        rows = aligned.view(torch.int64).view(-1, _WORDS)
        sums += [rows.sum(0), rows.sum(1)]
    if not sums:
        return torch.zeros(8, dtype=torch.uint8, device="cpu")
    mixed = torch.cat(sums)
    mixed += torch.arange(len(mixed), device=mixed.device) * _ODD[0]
    for factor in _ODD[1:]:
        mixed ^= (mixed >> 32) & 0xFFFFFFFF
        mixed *= factor
    return mixed.sum().view(1).view(torch.uint8)


def _whole_rows(blocks: Sequence[Tensor]) -> Iterator[Tensor]:
    batch: list[Tensor] = []
    size = 0
    for number, block in enumerate(blocks, 1):
        if block.numel() >= _LARGE_BYTES:
            whole = block.numel() // _ROW_BYTES * _ROW_BYTES
            yield block[:whole]
            block = block[whole:]
        batch.append(block)
        size += block.numel()
        if size >= _BATCH_BYTES or number == len(blocks):
            yield torch.cat([*batch, block.new_zeros(_ROW_BYTES - size % _ROW_BYTES)])
            batch, size = [], 0
