"""The files that a rewind has left although the job may have changed them. It must not use them."""

import time
from collections.abc import Iterable, Sequence

from mulligan.undo.recorder import Change, named_by, normal
from mulligan.undo.records import DoubtfulChange

_REPLACING = (Change.TRUNCATE, Change.REMOVE)


class Doubts:
    def __init__(self, doubts: Iterable[DoubtfulChange]) -> None:
        self._by_path = {each.path: each for each in doubts}

    @property
    def all(self) -> list[DoubtfulChange]:
        return list(self._by_path.values())

    @property
    def since(self) -> int:
        return min((each.since for each in self._by_path.values()), default=time.time_ns())

    def met_by(self, request: Sequence[str]) -> DoubtfulChange | None:
        change, path = Change(request[0]), normal(request[1])
        if not self._by_path or change in _REPLACING:
            return None
        if change is Change.PROGRAM:
            paths = [path, *named_by(request[2], request[3:])]
        else:
            paths = [f"{path}/" if change is Change.LIST else path]
        return next(filter(None, map(self._by_path.get, paths)), None)

    def drop_replaced(self, request: Sequence[str]) -> None:
        if Change(request[0]) in (*_REPLACING, Change.RENAME):
            self._by_path.pop(normal(request[-1]), None)
