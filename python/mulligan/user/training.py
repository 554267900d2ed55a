"""The script's view of its loop, and all that there is to it outside `--mode user`."""

from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    import torch


class Stateful(Protocol):
    """The state may be anything that pickle takes, with tensors anywhere in it."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


Registrable: TypeAlias = "Stateful | torch.Generator"


class Training:
    def __enter__(self) -> "Training":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Keeps an error that a fault has caused from ending the process before it has saved."""

    def load(self) -> int:
        """Loads the checkpoint, if the job has one, and returns the first step to run.

        `steps` does this too. Call it earlier for what depends on the state, such as an iterator over data.
        """
        return 0

    def steps(self, stop: int, update: Callable[[], object]) -> Iterator[int]:
        """The steps that are left below `stop`. After the loop's body has run for one, `update` is called.

        `update` steps the optimizer and clears the gradients. It must depend on nothing but them and the
        replicated state, and change nothing else.
        """
        for step in range(stop):
            yield step
            update()

    def allow(self, seconds: float) -> None:
        """Gives the running step this much longer before it counts as hung, as for an evaluation."""
