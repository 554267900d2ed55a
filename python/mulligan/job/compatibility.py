"""Reports, once each, the things in a job that Mulligan does not know or does not support."""

from collections.abc import Callable

from mulligan.errors import say

_MOST = 256


class Reports:
    def __init__(self, note: Callable[..., None]) -> None:
        """`note` writes an event into the journal."""
        self._note = note
        self._made: set[tuple[str, str]] = set()

    def add(self, problem: str, name: str, detail: str) -> None:
        if (name, detail) not in self._made and len(self._made) < _MOST:
            self._made.add((name, detail))
            say(detail)
            self._note("compatibility", problem=problem, name=name, detail=detail)
