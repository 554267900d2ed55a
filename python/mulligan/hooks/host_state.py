"""Logs the schedulers, gradient scalers and random generators, for checkpoints/export/host_state.py.

An export is of the end of a step, and `scheduler.step` and `scaler.update` come after the update that the
device's memory is from. So a record follows the end mark, and another follows each of those calls, until the
script's loop goes round or a backward pass begins. Each record is complete in itself.
"""

import functools
import marshal
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mulligan.hooks import state_values
from mulligan.hooks.iterations import Iterations
from mulligan.hooks.read_backs import Graph
from mulligan.hooks.state_metadata import StateMetadata
from mulligan.hooks.state_random import RandomState
from mulligan.hooks.wrapping import AnyFunction, untraced, wrap


@dataclass
class _Calls:
    """Of one scheduler's `step`, from an update to the next."""

    made: int = 0
    """Before the script's step was over."""
    is_called: bool = False


@dataclass
class _Followed:
    reference: "weakref.ref[Any]"
    calls: _Calls = field(default_factory=_Calls)
    history: list[_Calls] = field(default_factory=list)
    """The two before."""
    has_stepped: bool = False
    """A scaler's: whether it has let an optimizer step since its last `update`."""
    skipped: int = 0
    record: dict[str, Any] = field(default_factory=dict)

    @property
    def usual(self) -> int | None:
        """How many calls end a step, if it is called in every step."""
        is_regular = self.history and self.history[0] == self.history[-1] and self.history[0].is_called
        return self.history[0].made if is_regular else None


def _wrap_family(base: type, arounds: dict[str, AnyFunction]) -> None:
    """Also in its subclasses, present and future, which need not call their parent's methods."""

    def wrap_own(kind: type) -> None:
        for name in arounds.keys() & vars(kind).keys():
            wrap(kind, name, arounds[name])

    def on_subclass(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)  # type: ignore[arg-type]
        wrap_own(kind)

    family: list[Any] = [base]
    for kind in family:
        wrap_own(kind)
        family += [each for each in kind.__subclasses__() if each not in family]
    base.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment, method-assign]


class HostState:
    def __init__(
        self,
        metadata: StateMetadata,
        iterations: Iterations,
        add_to_catalog: Callable[[bytes, int], int],
        log: Callable[[bytes], None],
    ) -> None:
        self._metadata, self._iterations, self._log = metadata, iterations, log
        self._random = RandomState(add_to_catalog)
        self._schedulers: dict[int, _Followed] = {}
        self._scalers: dict[int, _Followed] = {}
        self._is_inner = False
        """Within a call of a scheduler or a scaler, which may call its parent or its parts."""
        self._loaded_at: int | None = None
        self._passes: int | None = None
        """The backward passes before the last update. None once that update's step is over."""
        self._record: dict[str, Any] = {}

    def install(self) -> None:
        new_scheduler = functools.partial(self._around_new, self._schedulers)
        new_scaler = functools.partial(self._around_new, self._scalers)
        _wrap_family(LRScheduler, {"__init__": new_scheduler, "step": self._around_step})
        _wrap_family(GradScaler, {"__init__": new_scaler, "update": self._around_update})
        wrap(Optimizer, "load_state_dict", self._around_load)

    def after_update(self, is_described: bool) -> None:
        """Call it after each end mark. It does not raise."""
        for each in list(self._scalers.values()):
            each.has_stepped |= bool(getattr(each.reference(), "_per_optimizer_states", None))
        self._passes = Graph.passes if is_described else None
        if not is_described:
            return
        for each in list(self._schedulers.values()):
            each.history = [*each.history[-1:], each.calls] if self._record else []
            each.calls = _Calls()
        self._log(self._encode(self._read_all))

    def _encode(self, read: Callable[[], None]) -> bytes:
        try:
            with torch._C.DisableTorchFunction():
                read()
            return marshal.dumps(self._record, 2)
        except Exception as error:  # the script's objects can do anything, and training matters more
            self._passes = None
            return marshal.dumps({"unavailable": f"reading them raised {type(error).__name__}"}, 2)

    def _read_all(self) -> None:
        scalers = []
        for followed in list(self._scalers.values()):
            if (scaler := followed.reference()) is not None:
                state = state_values.scaler_state(scaler)
                followed.record = {
                    "state": state,
                    "flags": state_values.overflow_flags(scaler) if state else [],
                    "is_stock": type(scaler).update.__module__.startswith("torch."),
                    "skipped": followed.skipped,
                }
                scalers.append(followed.record)
        self._record = {"scalers": scalers, "loaded_at": self._loaded_at, "settings": []}
        self._record |= {"schedulers": self._read_schedulers(), "random": self._random.read(True)}

    def _read_after_scheduler(self) -> None:
        self._record["settings"] = list(map(state_values.settings_of, self._metadata.optimizers()))
        self._record |= {"schedulers": self._read_schedulers(), "random": self._random.read(False)}

    def _read_schedulers(self) -> list[dict[str, Any]]:
        """The outermost ones of the described optimizers. A wrapper shares its optimizer's groups."""
        if not self._schedulers:
            return []
        groups = {id(each.param_groups) for each in self._metadata.optimizers()}
        alive = [(s, each) for each in list(self._schedulers.values()) if (s := each.reference()) is not None]
        inner = {id(part) for scheduler, _ in alive for part in state_values.parts_of(scheduler)}
        return [
            state_values.scheduler_state(scheduler) | {"made": each.calls.made, "usual": each.usual}
            for scheduler, each in alive
            if id(scheduler) not in inner
            and id(getattr(vars(scheduler).get("optimizer"), "param_groups", None)) in groups
        ]

    def _around_new(
        self, table: dict[int, _Followed], original: AnyFunction, own: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        """A scheduler's constructor steps it, which ends no step."""
        self._as_inner(original, own, args, kwargs)
        if not torch.compiler.is_compiling():
            _follow(table, own)

    def _as_inner(self, original: AnyFunction, own: Any, args: Any, kwargs: Any) -> Any:
        was_inner, self._is_inner = self._is_inner, True
        try:
            return original(own, *args, **kwargs)
        finally:
            self._is_inner = was_inner

    def _around_step(self, original: AnyFunction, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inner:
            return original(scheduler, *args, **kwargs)
        result = self._as_inner(original, scheduler, args, kwargs)
        self._after_step(scheduler)
        return result

    @untraced
    def _after_step(self, scheduler: Any) -> None:
        calls = _follow(self._schedulers, scheduler).calls
        calls.is_called = True
        if self._is_step_open():
            calls.made += 1
            self._log(self._encode(self._read_after_scheduler))

    def _around_update(self, original: AnyFunction, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inner or not scaler.is_enabled():
            return original(scaler, *args, **kwargs)
        tested = sum(len(each["found_inf_per_device"]) for each in scaler._per_optimizer_states.values())
        result = self._as_inner(original, scaler, args, kwargs)
        self._after_scaler(scaler, tested, args[0] if args else kwargs.get("new_scale"))
        return result

    @untraced
    def _after_scaler(self, scaler: Any, tested: int, new_scale: Any) -> None:
        followed = _follow(self._scalers, scaler)
        followed.skipped += not followed.has_stepped
        followed.has_stepped = False

        def read() -> None:
            # An optimizer that was tested after the end mark, and made none of its own, has overflowed.
            has_overflowed = tested > len(followed.record.get("flags", ()))
            followed.record["update"] = has_overflowed, state_values.plain(new_scale)

        if self._is_step_open():
            self._log(self._encode(read))

    def _is_step_open(self) -> bool:
        if self._passes != Graph.passes or self._iterations.has_gone_round():
            self._passes = None
        return self._passes is not None

    def _around_load(self, original: AnyFunction, *args: Any, **kwargs: Any) -> Any:
        self._loaded_at = self._iterations.number + 1
        return original(*args, **kwargs)


def _follow(table: dict[int, _Followed], value: Any) -> _Followed:
    if (key := id(value)) not in table:
        table[key] = _Followed(weakref.ref(value, lambda _: table.pop(key, None)))
    return table[key]
