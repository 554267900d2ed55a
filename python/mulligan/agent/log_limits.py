"""Keeps a node's logs within what its host can spare. A log at its limit waits, and is trimmed."""

from collections.abc import Callable, Collection

from mulligan.agent.trainer import LocalTrainer
from mulligan.errors import say
from mulligan.host import memory


class LogLimits:
    def __init__(self, note: Callable[..., None]) -> None:
        self._note = note
        self._has_told = False

    def update(self, trainers: Collection[LocalTrainer]) -> None:
        if not trainers:
            return
        spare = memory.spare_memory()
        held = sum(min(each.shared.tail - each.shared.head, each.log_bytes) for each in trainers)
        limit = memory.log_limit(spare, held, len(trainers))
        for trainer in trainers:
            trainer.limit_log(limit)
        if spare < 0 and not self._has_told:
            self._has_told, available = True, memory.available_memory()
            self._note("low_memory", available_bytes=available)
            say(
                f"only {memory.format_size(available)} of host memory is available;"
                " while that lasts, logs are kept short and snapshots take no more of it"
            )
