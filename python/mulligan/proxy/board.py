"""The board, from which a proxy learns that all ranks have arrived before the agent says so."""

import contextlib
import time

from mulligan._native import ffi, lib
from mulligan.protocol import messages
from mulligan.protocol.channel import BOARD_BYTES, map_file
from mulligan.proxy.loop import Loop
from mulligan.proxy.vendor import Frozen, state

_PATIENCE_SECONDS = 0.05  # after a longer wait, the agent's verdict comes soon enough
_LOOK_NANOSECONDS = 1_000_000


class Board:
    def __init__(self, loop: Loop, board: int) -> None:
        self._loop, self._board = loop, ffi.cast("mg_board *", map_file(board, BOARD_BYTES))
        self._next: messages.Turn | None = None
        self._current: messages.Turn | None = None
        self._epoch = 0

    def expect(self, turn: messages.Turn | None) -> None:
        self._next, self._epoch = turn, state.epoch

    def begin(self) -> None:
        """At every update. A turn serves only the next, and none outlives a recovery: old marks stay up."""
        self._current, self._next = self._next if self._epoch == state.epoch else None, None

    def all_have_arrived(self) -> bool:
        """Precondition: this rank's arrival has been sent. False leaves the answer to the agent."""
        if (turn := self._current) is None:
            return False
        lib.mg_post_turn(self._board, turn.place, turn.number)
        deadline, places = time.monotonic() + _PATIENCE_SECONDS, turn.places
        with contextlib.suppress(Frozen):  # a verdict may have been sent before it
            while not self._loop.has_news and time.monotonic() < deadline:
                if lib.mg_await_turn(self._board, places, len(places), turn.number, _LOOK_NANOSECONDS):
                    return True
                self._loop.run(state.cursor, lib.MG_SERVE_EARLY, 0)
        return False
