"""Which ranks have hung, when a recovery has told all of them to abort and report. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterable

from mulligan._native import lib
from mulligan.protocol.trainer import Host, Trainer

_START_SECONDS = 120.0


class ReportDeadlines:
    def __init__(
        self,
        members: Iterable[Trainer],
        restarted: Collection[Trainer],
        stuck_before: Iterable[Trainer],
        hang_timeout: float,
    ) -> None:
        self._restarted, self._stuck_before, self._hang_timeout = (
            restarted,
            Counter(stuck_before),
            hang_timeout,
        )
        self._members = list(members)
        self._last: dict[Trainer, tuple[int, float]] = {}

    def reset(self) -> None:
        self._last.clear()

    def overdue(self, reported: Collection[Trainer], now: float) -> list[Trainer]:
        """An abort may wait for a neighbour on its node, whose end would free it.

        So a rank that is only in its aborts goes after those whose devices are stuck, and one at a time.
        """
        silent = [member for member in self._members if member not in reported]
        late = [member for member in silent if self._silence(member, now) > self._patience(member)]
        aborting = {member for member in silent if member.shared.setup & lib.MG_ABORTING}
        awaited = {
            member.host for member in silent if member not in aborting and member not in self._restarted
        }
        first: dict[Host, Trainer] = {}
        for member in late:
            if member in aborting and member.host not in awaited:
                first.setdefault(member.host, member)
        return [*(member for member in late if member not in aborting), *first.values()]

    def _silence(self, member: Trainer, now: float) -> float:
        progress, since = self._last.get(member, (None, now))
        if progress != member.shared.progress:
            self._last[member] = member.shared.progress, (since := now)
        return now - since - member.host.lag

    def _patience(self, member: Trainer) -> float:
        shared, short = member.shared, min(max(self._hang_timeout / 4, 3.0), 20.0)
        is_loading = shared.setup >= lib.MG_LOADING
        if member in self._restarted and (is_loading or shared.activity == lib.MG_WAITING):
            # After a fault, a driver that never answers is likelier than one that is slow.
            return max(_START_SECONDS * 2.0 ** self._stuck_before[member], self._hang_timeout)
        if is_loading:  # which waits for the device, if that has work
            is_idle = shared.finished >= shared.dispatched
            return max(float(lib.MG_SETUP_SECONDS) if is_idle else _START_SECONDS, self._hang_timeout)
        return max(short, self._hang_timeout) if shared.setup else short
