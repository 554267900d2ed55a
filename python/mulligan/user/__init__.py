"""What a script adds for `mulligan run --mode user`. docs/modes.md is the manual.

    with user.register(replicated=[model, optimizer], private=[data]) as training:
        for step in training.steps(1000, update):
            model(next_batch(data)).backward()

`trainer/` runs in the script's process, and `agent/` in `mulligan run`. Only the first imports PyTorch.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    import torch

__all__ = ["Stateful", "Training", "register"]

SOCKET_VARIABLE = "MULLIGAN_USER_SOCKET"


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


def register(*, replicated: Sequence[Registrable], private: Sequence[Registrable] = ()) -> Training:
    """Names the job's state. Every rank calls it once, and enters the result around its loop.

    `replicated` is what only the update changes: the model, the optimizer, a scheduler, a gradient scaler.
    It may turn out to be sharded; checksums decide. `private` is what the rest of a step changes, such as
    the position in the data. Modules' buffers and the global random generators are private without asking.
    """
    if not all(isinstance(each, Sequence) for each in (replicated, private)):
        raise TypeError("register takes lists, as in replicated=[model, optimizer], private=[loader]")
    if address := os.environ.get(SOCKET_VARIABLE):
        from mulligan.user.trainer.loop import ProtectedTraining

        return ProtectedTraining(address, replicated, private)
    return Training()
