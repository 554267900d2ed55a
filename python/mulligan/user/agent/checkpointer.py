"""Tells the ranks to save, periodically or after a fault, and chooses the checkpoint that they load."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from pathlib import Path

from mulligan.checkpoints import codec
from mulligan.errors import MulliganError, say
from mulligan.host import processes
from mulligan.job.intervals import Interval
from mulligan.job.journal import Journal
from mulligan.job.settings import Settings
from mulligan.job_folder import JobFolder
from mulligan.user import messages
from mulligan.user.agent import planner, user_store
from mulligan.user.agent.planner import RankState
from mulligan.user.agent.ranks import Rank, Ranks

# A silent rank is given the hang timeout, or only this long if its replicas have saved its state.
_SPARE_SECONDS = 2.0
_LEAST_SECONDS = 10.0
_POLL_SECONDS = 0.005


class Checkpointer:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self._settings, self._journal = settings, journal
        folder = settings.checkpoint_dir or JobFolder(settings.job_dir).checkpoints
        self.store = user_store.UserStore(folder, settings.job)
        self.step: int | None = None
        """The step of the newest complete checkpoint."""
        self.interval = Interval(time.monotonic())
        self._lock = asyncio.Lock()
        self._last, self._cost = time.monotonic(), 0.0

    def is_due(self, step: int) -> bool:
        every, now = self._settings.checkpoint_every, time.monotonic()
        if every == "auto":
            return now - self._last >= self.interval.seconds(self._cost, now)
        return every is not None and step % every == 0

    async def take(self, ranks: Ranks, reason: str, everyone: bool = False) -> Path | None:
        """Saves the ranks' recovery point, unless it is on disk already. The gate must stay closed."""
        async with self._lock:
            if not ranks.step or ranks.step == self.step:
                return None
            start = time.monotonic()
            try:
                path, size = await self._write(ranks, ranks.step, everyone)
            except (MulliganError, OSError) as error:
                self._journal.write("checkpoint_failed", reason=str(error))
                say(f"no checkpoint of step {ranks.step}: {error}")
                path = None
            else:
                self.step, self._cost = ranks.step, time.monotonic() - start
                seconds = dict.fromkeys(("seconds", "stall_seconds"), round(self._cost, 4))
                self._journal.write(
                    "checkpoint", path=path, step=self.step, reason=reason, bytes=size, **seconds
                )
            await asyncio.to_thread(self.store.expire, self._settings.checkpoints_kept)
            self._last = time.monotonic()
            return path

    async def choose(self) -> user_store.UserCheckpoint | None:
        async with self._lock:
            known = set(self.store.damaged)
            choice = await asyncio.to_thread(self.store.choose)
        for path in self.store.damaged.keys() - known:
            self._journal.write("checkpoint_damaged", path=path, reason=self.store.damaged[path])
            say(f"{self.store.damaged[path]}, so that checkpoint is not used")
        self.step, self._last = choice.manifest.step if choice else None, time.monotonic()
        return choice

    async def _write(self, ranks: Ranks, step: int, everyone: bool) -> tuple[Path, int]:
        """After a fault every rank saves, since a second fault may kill any of them."""
        writers = [rank for rank in ranks.values() if rank.connection.is_open]
        if all(rank.step == step for rank in writers):
            states = planner.states_at(step, ranks)
            writers.sort(key=lambda rank: rank.number, reverse=True)
            holders = {states[rank.number].checksum: rank for rank in writers}
            for number, state in states.items():
                if state.checksum not in holders:
                    raise MulliganError(f"rank {number} has no replica that is alive")
            writers = writers if everyone else list(holders.values())
        folder, start = self.store.begin(), time.monotonic()
        for rank in writers:
            rank.saved = None
            rank.connection.send(messages.SaveState(step, folder / user_store.replicated_name(rank.number)))

        while waiting := [
            rank
            for rank in writers
            if not _reply(rank, folder) and rank.connection.is_open
            if not processes.is_stopped(rank.connection.pid)
        ]:
            silence = time.monotonic() - max(start, *(rank.connection.last_heard for rank in waiting))
            if silence > max(self._settings.hang_timeout, _LEAST_SECONDS):
                break
            if silence > _SPARE_SECONDS:
                with contextlib.suppress(MulliganError):
                    _covered(ranks, step, folder)
                    break
            await asyncio.sleep(_POLL_SECONDS)

        states, files = _covered(ranks, step, folder)
        settings = codec.encode(self._settings)
        return await asyncio.to_thread(self.store.finish, folder, step, states, files, settings)


def _reply(rank: Rank, folder: Path) -> messages.StateSaved | messages.SaveFailed | None:
    """The rank's reply about this folder. A reply to an earlier request may arrive late."""
    if rank.saved is None:
        return None
    path = rank.saved.file.path if isinstance(rank.saved, messages.StateSaved) else rank.saved.path
    return rank.saved if path.parent == folder else None


def _covered(ranks: Ranks, step: int, folder: Path) -> tuple[dict[int, RankState], Collection[messages.File]]:
    """Raises unless every rank's state is known, and is in a file."""
    states = planner.states_at(step, ranks)
    replies = [(number, _reply(rank, folder)) for number, rank in ranks.items()]
    files = {number: each.file for number, each in replies if isinstance(each, messages.StateSaved)}
    failures = [f"; rank {n}: {each.reason}" for n, each in replies if isinstance(each, messages.SaveFailed)]
    saved = {states[number].checksum for number in files}
    for number, state in states.items():
        if state.checksum not in saved:
            raise MulliganError(f"neither rank {number} nor a replica of it has saved{''.join(failures)}")
    return states, list(files.values())
