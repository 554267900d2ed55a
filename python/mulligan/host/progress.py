"""How far a long copy has got, and a bar that shows it on a terminal."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_QUIET_SECONDS, _REDRAW_SECONDS = 0.5, 0.2


class Progress:
    """Any thread may count bytes, or read the share."""

    def __init__(self) -> None:
        self._done = self._total = 0
        self._lock = threading.Lock()

    def expect(self, size: int) -> None:
        self._total += size

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size

    def share(self) -> float | None:
        return min(self._done / self._total, 1.0) if self._total else None


@contextlib.contextmanager
def bar(title: str, share: Callable[[], float | None]) -> Iterator[None]:
    """Draws on standard error if that is a terminal and the block takes long, and leaves no trace."""

    def draw() -> None:
        if over.wait(_QUIET_SECONDS):
            return
        from rich import console, progress

        with progress.Progress(
            console=console.Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as shown:
            task = shown.add_task(title, total=None)
            while True:
                if (done := share()) is not None:
                    shown.update(task, total=1, completed=done)
                shown.refresh()
                if over.wait(_REDRAW_SECONDS):
                    return

    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    over, thread = threading.Event(), threading.Thread(target=draw, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
