"""Decides when the ranks replay from their last snapshot without a fault, and what the result means."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mulligan.coordinator.sdc import checksum_history
from mulligan.coordinator.sdc.triage import Triage
from mulligan.coordinator.steps.quiesce import Quiesce
from mulligan.coordinator.steps.snapshot_policy import SnapshotPolicy
from mulligan.errors import say
from mulligan.job.settings import Settings
from mulligan.protocol import messages
from mulligan.protocol.gate import GateState
from mulligan.protocol.points import Point
from mulligan.protocol.trainer import Trainer, is_exact

_GROWTH = 16
_MODELS_VALIDATED = 16  # at once, and after that only each time that their number has doubled
_BUDGET = 0.001
_AGREEMENTS = 64  # of replays, before a run that differs from them is taken for the hardware's error
_FEWEST_STEPS_APART = 512  # before the budget shortens the gaps

Arrivals = Mapping[int, messages.Arrival]


@dataclass
class Validation:
    starts: dict[int, tuple[Point | None, Point]]
    """For each rank's `GateReply.validate_from`."""
    is_sample: bool
    """It is the step's validation, and not only part of replaying every step."""
    rounds: dict[int, list[messages.Validated]] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)
    is_replaying: bool = False
    """Until then the ranks are still finishing the step, on true memory."""

    @property
    def is_lean(self) -> bool:
        """Whether its first round restores only what a just-in-time recovery would."""
        return all(point for point, _ in self.starts.values())

    def history(self, replay: int) -> checksum_history.History:
        return {number: {m.step: m for m in each[replay].reports} for number, each in self.rounds.items()}


class Validations:
    def __init__(
        self,
        settings: Settings,
        gate: GateState,
        snapshot_policy: SnapshotPolicy,
        quiesce: Quiesce,
        triage: Triage,
        note: Callable[..., None],
    ) -> None:
        self._settings, self._gate, self._snapshot_policy, self._quiesce = (
            settings,
            gate,
            snapshot_policy,
            quiesce,
        )
        self._triage, self._note = triage, note
        self._validations: dict[int, Validation] = {}
        self._has_warned = False

    def is_possible(self, group: Sequence[Trainer], arrivals: Arrivals) -> bool:
        """It takes room for a second snapshot, and the communicators of the first."""
        return all(
            (snapshot := self._gate.points[member.number].snapshot)
            and snapshot.position
            and snapshot.objects.lineup == arrivals[member.number].lineup
            and self._snapshot_policy.fits_two(member)
            and not member.unreplayable
            for member in group
        )

    def is_poisoned(self, trainer: Trainer) -> bool:
        validation = self._validations.get(trainer.number)
        return validation is not None and validation.is_replaying and validation.is_lean

    def is_sampling(self, group: Sequence[Trainer], arrivals: Arrivals) -> bool:
        """Whether a validation needs a snapshot here: at the start of its step, and at the end."""
        return self._settings.validate and all(
            (arrival := arrivals[member.number]).at_update
            and arrival.iteration.ending != "pending"
            and arrival.iteration.number >= member.validation.next_validation
            and (arrival.point or self._settings.sdc_every != "off")
            and self._snapshot_policy.fits_two(member)
            and not member.unreplayable
            for member in group
        )

    def is_due(self, group: Sequence[Trainer], arrivals: Arrivals) -> bool:
        if self._triage.suspicion_of(group):
            return True
        every = self._settings.sdc_every
        if not isinstance(every, int) or not self._replays_everything(group):
            return False
        snapshots = [self._gate.points[member.number].snapshot for member in group]
        steps = zip((arrivals[member.number].iteration.number for member in group), snapshots, strict=True)
        return any(
            snapshot and step // every > snapshot.iteration.number // every for step, snapshot in steps
        )

    def due_step(self, group: Sequence[Trainer], step: int) -> int | None:
        """The next after this one at which a replay may need a snapshot."""
        dues = [member.validation.next_validation for member in group if self._settings.validate]
        if isinstance(every := self._settings.sdc_every, int) and self._replays_everything(group):
            dues.append((step // every + 1) * every)
        return min((due for due in dues if due > step), default=None)

    def plan(self, group: Sequence[Trainer], arrivals: Arrivals, sampling: bool) -> Validation | None:
        """For a gate at which a snapshot is to be taken, before it opens."""
        is_pending = self._triage.suspicion_of(group) is not None
        if not (sampling or is_pending or self._replays_everything(group)) or not self.is_possible(
            group, arrivals
        ):
            return None
        starts: dict[int, tuple[Point | None, Point]] = {}
        is_sample = is_lean = sampling and not is_pending
        for member in group:
            number = member.number
            held, arrival = self._gate.points[number], arrivals[number]
            assert held.snapshot
            point, start = member.updates.snapshot_point, held.snapshot.iteration.number
            starts[number] = point, held.snapshot
            is_sample &= start == arrival.iteration.number - 1 >= member.validation.next_validation
            is_lean &= bool(arrival.point and point and point.position == held.snapshot.position)
        if not (is_sample or is_pending or self._replays_everything(group)):
            return None
        if not (is_sample and is_lean):
            starts = {number: (None, snapshot) for number, (_, snapshot) in starts.items()}
        validation = Validation(starts, is_sample)
        for member in group:
            self._validations[member.number], member.validation.is_validating = validation, True
            if is_sample:
                step, every = arrivals[member.number].iteration.number, self._settings.validate_every
                member.validation.next_validation = -(-step // every) * every if every else _GROWTH * step
        return validation

    def saved(self, group: Sequence[Trainer], committed: bool) -> None:
        validation = self._validations[group[0].number]
        validation.is_replaying = committed
        self._order(group, not validation.is_lean if committed else None)

    def on_validated(self, trainer: Trainer, message: messages.Validated, group: Sequence[Trainer]) -> None:
        validation = self._validations[trainer.number]
        validation.rounds.setdefault(trainer.number, []).append(message)
        if len({len(validation.rounds.get(number, ())) for number in validation.starts}) > 1:
            return
        replays = len(validation.rounds[trainer.number])
        if suspicion := self._triage.suspicion_of(group):
            if validation.is_lean and replays == 1:
                self._order(group, True)
                return
            self._triage.on_validated(suspicion, validation.history(-1))
        elif not self._judge(validation, group, replays):
            self._order(group, True)
            return
        if trainer.number in self._validations:  # or else a recovery has taken over
            self._order(group, None)

    def conclude(self, group: Sequence[Trainer], result: str) -> None:
        """Inconclusive means that the kernels are not deterministic: no two runs agreed."""
        validation, step = (
            self._validations[group[0].number],
            max(member.shared.iteration for member in group) - 1,
        )
        for member in group:
            member.validation.agreements += result == "passed"
        if not validation.is_sample and result == "passed":
            return
        for member in group:
            state = member.validation
            # Kernels that have varied once may agree by chance.
            if (state.validated, result) != ("inconclusive", "passed"):
                state.validated = result
            state.exact_on = member.placement if state.validated == "passed" else None
            if result == "failed":
                state.barred = f"validation failed: step {step} read memory that was presumed dead"
            if not self._settings.validate_every:
                # As much again for the snapshot at the start of the step.
                affordable = (
                    2 * (time.monotonic() - validation.started) / _BUDGET / member.updates.step_seconds
                )
                soonest = step + max(int(affordable), _FEWEST_STEPS_APART)
                state.next_validation = min(state.next_validation, soonest)
        self._note("validated", ranks=sorted(member.rank for member in group), step=step, result=result)

    def begin_model(self, trainer: Trainer, step: int) -> None:
        """What a validation showed of the last does not hold for this one, whose first update that was."""
        state = trainer.validation
        state.validated, state.exact_on, state.agreements = "not yet", None, 0
        state.models += 1
        if state.models <= _MODELS_VALIDATED or state.models.bit_count() == 1:
            state.next_validation = min(state.next_validation, step + 2)

    def note_varying(self, group: Sequence[Trainer], step: int) -> None:
        """A recovery's replay has shown that the kernels are not deterministic."""
        for member in group:
            member.validation.validated, member.validation.exact_on = "inconclusive", None
        self._note("validated", ranks=sorted(m.rank for m in group), step=step, result="inconclusive")

    def stays_exact(self, group: Sequence[Trainer], has_new_ports: bool) -> bool:
        """On another GPU, or through other network ports, a collective may add in another order."""
        if has_new_ports or not is_exact(group):
            for member in group:
                member.validation.exact_on = None
        return is_exact(group)

    def abandon(self, group: Sequence[Trainer]) -> None:
        """The log that it replays is damaged, so only the later snapshot is of any use."""
        for member in group:
            self._validations.pop(member.number, None)

    def freeze(self, group: Sequence[Trainer]) -> None:
        """The later snapshot has not been shown to be good, so the earlier one stands again."""
        for member in group:
            member.validation.is_validating = False
            if validation := self._validations.pop(member.number, None):
                self._gate.set_snapshot(member.number, validation.starts[member.number][1])

    def _replays_everything(self, group: Sequence[Trainer]) -> bool:
        """A number for --sdc-every asks that every update be checked: with no replica, by a replay."""
        if not isinstance(self._settings.sdc_every, int):
            return False
        known = self._triage.history
        classes = {member: known.class_of(member.number) for member in group}
        sizes = Counter(name for name in classes.values() if name is not None)
        lonely = [m for m, name in classes.items() if known.has_weights(m.number) and sizes[name or 0] <= 1]
        if not lonely or any(member.validation.validated == "inconclusive" for member in group):
            return False
        if not self._has_warned:
            self._has_warned = True
            say(
                f"rank {lonely[0].rank} has no replica to compare with, so a number for --sdc-every"
                " runs every step twice; `auto` keeps within 1%"
            )
        return True

    def _judge(self, validation: Validation, group: Sequence[Trainer], replays: int) -> bool:
        """False if it takes another control replay to tell."""
        first, rounds = self._triage.reports_of(group), validation.rounds.values()
        steps = [checksum_history.first_difference(first, validation.history(n)) for n in range(replays)]
        bits = [steps[n] is None and all(each[n].same_bits for each in rounds) for n in range(replays)]
        answers = [all(each[n].same_read_backs for each in rounds) for n in range(replays)]
        is_varying = any(member.validation.validated == "inconclusive" for member in group)
        if bits[0] and answers[0]:
            self.conclude(group, "passed")
        elif replays == 1:
            return False
        elif validation.is_lean and ((bits[1] and not bits[0]) or (answers[1] and not answers[0])):
            self.conclude(group, "failed")
        elif (
            steps[1] is None
            or is_varying
            or checksum_history.first_difference(validation.history(0), validation.history(-1)) is not None
        ):
            self.conclude(group, "inconclusive")
        elif replays + min(member.validation.agreements for member in group) < _AGREEMENTS:
            return False
        else:
            self._triage.unrepeated(group, steps[1], validation.history(1))
        return True

    def _order(self, group: Sequence[Trainer], control: bool | None) -> None:
        for member in group:
            member.send(messages.ValidateAgain(control))
        if control is not None:
            return
        for member in group:
            self._validations.pop(member.number, None)
            member.validation.is_validating = False
        self._quiesce.saved(group)
