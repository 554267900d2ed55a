"""What a script adds for `mulligan run --mode user`. docs/modes.md is the manual.

    with user.register(replicated=[model, optimizer], private=[data]) as training:
        for step in training.steps(1000, update):
            model(next_batch(data)).backward()

`trainer/` runs in the script's process, and `agent/` in `mulligan run`. Only the first imports PyTorch.
"""

import os
from collections.abc import Sequence

from mulligan.user.training import Registrable, Stateful, Training

__all__ = ["Stateful", "Training", "register"]

SOCKET_VARIABLE = "MULLIGAN_USER_SOCKET"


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
