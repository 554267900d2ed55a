"""What the exit of one node's command means for the others."""

import time
from collections.abc import Callable

from mulligan.cluster.protocol import Dismissed, WantPulse
from mulligan.cluster.remote import RemoteHost
from mulligan.cluster.roster import Roster
from mulligan.coordinator.checkpointer import Checkpointer
from mulligan.coordinator.rewinds import Rewinds

# The other commands get this long to fail by themselves, and to say why.
_GRACE_SECONDS = 10.0
# A signal that is meant for the whole job reaches all nodes within this.
_SIGNAL_SECONDS = 2.0


def failure_of(host: RemoteHost) -> str:
    return f"the command of {host.name} has exited with status {host.life.exit_code}"


class Endings:
    def __init__(
        self,
        roster: Roster,
        rewinds: Rewinds,
        checkpointer: Checkpointer,
        lose: Callable[[RemoteHost, str], None],
        stop: Callable[[str], None],
    ) -> None:
        self._roster, self._rewinds, self._checkpointer = roster, rewinds, checkpointer
        self._lose, self._stop = lose, stop
        self._failed_at: float | None = None

    def review(self) -> bool:
        """Whether every command has exited, and nothing is left to do."""
        seats = self._roster.holders.values()
        failed = [host for host in seats if host.life.exit_code]
        if self._rewinds.is_restoring or not failed:
            self._failed_at = None
        elif self._failed_at is None:
            self._failed_at = time.monotonic()
            for host in failed:
                if host.life.exit_code and not host.life.was_told:
                    self._rewinds.on_command_exit(host.life.exit_code)
            for host in seats:
                host.link.send(WantPulse())
        if self._rewinds.is_restoring or self._checkpointer.lock.locked():
            return False
        running = [host for host in seats if host.life.exit_code is None]
        if not running and self._roster.is_full:
            return True
        if self._failed_at is not None:
            self._after_failure(failed[0], running, self._failed_at)
        return False

    def _after_failure(self, failed: RemoteHost, running: list[RemoteHost], when: float) -> None:
        """A command may have failed because another node has vanished, and then the job is rewound."""
        waited = time.monotonic() - when
        if any(host.life.was_told or host.link.heard_at < when for host in running):
            return
        is_replaceable = (
            self._roster.has_spare and self._rewinds.is_possible and failed.hello.cluster.rank > 0
        )
        if failed.life.was_told and is_replaceable and waited > _SIGNAL_SECONDS:
            failed.link.send(Dismissed({"steps": None, "ranks": []}))
            self._lose(failed, "was told to end")
        elif waited > _GRACE_SECONDS and not any(host.is_silent(time.monotonic()) for host in running):
            self._stop(failure_of(failed))
