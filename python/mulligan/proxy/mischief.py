"""Injected faults that raise no error, and only make numbers wrong."""

import random

from mulligan.protocol.points import Block
from mulligan.proxy.device_kernels import DeviceKernels
from mulligan.proxy.vendor import state

_NAN = 0x7FFFFFFF  # as a float, as two of either 16-bit kind, and twice over as a double
_FRACTION_BITS = range(16, 23)  # lower ones may be rounded away at once


class SilentFaults:
    """The device must be idle."""

    def __init__(self, device_kernels: DeviceKernels) -> None:
        self._device_kernels = device_kernels
        self._true_words: dict[int, int] = {}

    @property
    def is_glitching(self) -> bool:
        return bool(state.is_glitching)

    def flip_bit(self, weights: tuple[Block, ...], seed: int) -> None:
        """The first block is a parameter."""
        dice, block = random.Random(seed), next(each for each in weights if each.bytes >= 4)
        address = block.address + 4 * dice.randrange(block.bytes // 4)
        self._write(address, self._read(address) ^ 1 << dice.choice(_FRACTION_BITS))

    def glitch(self, weights: tuple[Block, ...], nan: bool) -> None:
        """Kernels read wrong values until `end_glitch`, and memory keeps no trace but what they computed."""
        offsets, state.is_glitching = (0, 4) if nan else (0,), True
        for address in (block.address + at for block in weights for at in offsets if block.bytes >= at + 4):
            word = self._true_words.setdefault(address, self._read(address))
            self._write(address, _NAN if nan else word ^ 1 << _FRACTION_BITS[-1])

    def end_glitch(self) -> None:
        while self._true_words:
            self._write(*self._true_words.popitem())
        state.is_glitching = False

    def _read(self, address: int) -> int:
        return int.from_bytes(self._device_kernels.read(Block(address, 4)), "little")

    def _write(self, address: int, word: int) -> None:
        self._device_kernels.write(address, word.to_bytes(4, "little"))
