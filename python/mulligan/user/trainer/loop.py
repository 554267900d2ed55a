"""The script's loop under `--mode user`.

The update is the only thing that changes replicated state, and no rank is given it before every rank's device
has finished the step's body and the agent has every rank's private state. So after a fault all healthy ranks
hold the same step, or are about to, and no update is ever queued behind a collective that may not finish.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType

import torch
import torch.distributed as dist

from mulligan.errors import MulliganError
from mulligan.faults import FaultKind
from mulligan.job.torch_names import USER_MODE, Feature, Probe
from mulligan.user import Registrable, Training, messages
from mulligan.user.trainer import checksums, files, packing
from mulligan.user.trainer.device import Device
from mulligan.user.trainer.state import State
from mulligan.user.trainer.watchdog import ReplicatedState, Watchdog

_SCRIPTS_OWN = re.compile(r"out of memory|device-side assert|invalid usage|invalid argument", re.IGNORECASE)
_OF_A_COLLECTIVE = re.compile(r"NCCL|gloo/|[Cc]onnection (closed|reset) by peer")
_OF_THE_DEVICE = re.compile(r"CUDA error|CUBLAS_STATUS_EXECUTION_FAILED|CUDNN_STATUS_EXECUTION_FAILED")


class ProtectedTraining(Training):
    def __init__(
        self, address: str, replicated: Sequence[Registrable], private: Sequence[Registrable]
    ) -> None:
        self._address = address
        self._probe = Probe(USER_MODE, str(torch.__version__), self._report)
        self._state = State(replicated, private, lambda: self._probe.allows(Feature.USER_BUCKETS))
        self._device = Device(self._state.gpu)
        self._watchdog: Watchdog | None = None
        self._first = 0
        self._is_entered = self._has_begun = self._has_left = False

    def __enter__(self) -> Training:
        self._is_entered = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_entered = False
        if watchdog := self._watchdog:
            try:
                if error is None:
                    self._leave(watchdog)
                else:
                    watchdog.give_up()
                    detail = f"{type(error).__name__}: {error}".partition("\n")[0]
                    watchdog.send(messages.Interrupted(fault_behind(error), detail))
                    watchdog.await_release()
            finally:
                watchdog.stop_protecting()

    def load(self) -> int:
        self._connected()
        return self._first

    def steps(self, stop: int, update: Callable[[], object]) -> Iterator[int]:
        if not callable(update):
            raise TypeError("steps takes the update as a function, as in steps(1000, update)")
        watchdog = self._connected()
        if self._has_begun:
            raise MulliganError("steps() may be called once; count the steps through all epochs")
        self._has_begun = True
        return self._run(watchdog, stop, update)

    def allow(self, seconds: float) -> None:
        self._connected().send(messages.Allowed(float(seconds)))

    def _connected(self) -> Watchdog:
        if not self._is_entered:
            raise MulliganError("the loop must be inside `with mulligan.user.register(...) as training:`")
        if self._watchdog is None:
            registered = messages.Registered(*_place_in_job(), self._device.uuid)
            self._watchdog = Watchdog(self._address, self._device)
            self._probe.start()
            self._watchdog.send(registered)
            load = self._watchdog.await_load()
            if load.files:
                self._restore(*load.files)
            self._first = load.step
        return self._watchdog

    def _report(self, problem: str, name: str, detail: str) -> None:
        self._connected().send(messages.Incompatible(problem, name, detail))

    def _versions_of(self, state: packing.Packed) -> object:
        """Equal only if no tensor has been changed in place."""
        is_known = self._probe.allows(Feature.USER_VERSIONS)
        return [tensor._version for tensor in state.tensors] if is_known else object()

    def _restore(self, replicated: messages.File, private: messages.File) -> None:
        saved = files.read(replicated)
        self._state.restore(saved, files.read(private))
        both = (checksums.of_state(state, self._device.fetch) for state in (saved, self._state.replicated()))
        if not checksums.have_same_tensors(*both):
            raise MulliganError(
                f"after loading {replicated.path} the tensors are not those that were saved;"
                " does a load_state_dict convert or leave out some of them?"
            )

    def _run(self, watchdog: Watchdog, stop: int, update: Callable[[], object]) -> Iterator[int]:
        # Undo the script's random draws since the load. The checkpoint's state already includes them.
        self._state.restore_generators()
        self._reach(watchdog, self._first, None)
        for step in range(self._first, stop):
            yield step
            arrival = self._arrival(step)
            watchdog.send(arrival)
            reply = watchdog.await_reply()
            del self._point
            with self._state.checking_optimizers() if step == self._first else contextlib.nullcontext():
                update()
            if self._state.has_gradients():
                raise MulliganError(
                    "the update must end with optimizer.zero_grad(), since gradients are not saved;"
                    " to accumulate them, run several backward passes in one step"
                )
            self._reach(watchdog, step + 1, arrival.private)
            if isinstance(reply, messages.Update) and reply.then_wait:
                watchdog.await_reply()
        self._leave(watchdog)

    def _reach(self, watchdog: Watchdog, step: int, at_gate: bytes | None) -> None:
        state = self._state.replicated()
        self._point = ReplicatedState(step, state, checksums.of_state(state, self._device.fetch))
        self._versions = self._versions_of(state)
        private = self._private()
        watchdog.send(messages.Reached(step, self._point.checksum, None if private == at_gate else private))
        watchdog.set_point(self._point)

    def _arrival(self, step: int) -> messages.Arrived:
        # A restart kills healthy ranks too, and what they have printed would be lost with their buffers.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        settings = checksums.of_skeleton(self._state.replicated())  # the body may set a learning rate
        gradients = checksums.of_state(self._state.gradients(), self._device.fetch)
        is_untouched = self._versions == self._versions_of(self._point.state)
        inputs = f"{self._point.checksum}-{settings}-{gradients}" if is_untouched else None
        return messages.Arrived(step, inputs, self._private())

    def _private(self) -> bytes:
        state = self._state.private()
        return b"".join(packing.encode(state, self._device.fetch(state.blocks)))

    def _leave(self, watchdog: Watchdog) -> None:
        if not self._has_left:
            self._has_left = True
            watchdog.send(messages.Left())
            watchdog.await_reply()


def fault_behind(error: BaseException) -> FaultKind | None:
    """The kind of fault that an exception may stand for. PyTorch raises most as a plain RuntimeError."""
    if isinstance(error, RuntimeError) and not _SCRIPTS_OWN.search(text := str(error)):
        if _OF_THE_DEVICE.search(text):
            return FaultKind.STICKY
        if _OF_A_COLLECTIVE.search(text):
            return FaultKind.NCCL
    return fault_behind(error.__cause__) if error.__cause__ else None


def _place_in_job() -> tuple[int, int]:
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if dist.is_available() and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    if (here := int(os.environ.get("LOCAL_WORLD_SIZE", size))) < size:
        raise MulliganError(f"--mode user takes one node, and this one has {here} of {size} ranks")
    return rank, size
