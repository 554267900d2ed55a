"""Keeps one proxy standing by, so that a recovery does not wait for Python and the libraries to load."""

import contextlib
from collections.abc import Mapping

from mulligan.agent.proxy_process import Standby


class StandbyPool:
    def __init__(self) -> None:
        self._standby: Standby | None = None
        self._wanted: tuple[Mapping[str, str], Mapping[str, str]] | None = None

    def take(self, environment: Mapping[str, str], libraries: Mapping[str, str]) -> Standby:
        """A new one, if the one that waits has loaded something else."""
        self._wanted = environment, libraries
        if self._standby and not self._standby.suits(environment, libraries):
            self.close()
        standby, self._standby = self._standby, None
        return standby or Standby(environment, libraries)

    def refill(self) -> None:
        """For a calm moment."""
        wanted, self._wanted = self._wanted, None
        if wanted:
            with contextlib.suppress(OSError):  # a recovery tries again, and reports it
                self._standby = Standby(*wanted)

    def close(self) -> None:
        if self._standby:
            self._standby.dismiss()
            self._standby = None
