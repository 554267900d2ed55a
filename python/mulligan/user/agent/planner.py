"""Works out what each rank's state is at a step, also for ranks that died on their way there. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

from mulligan.errors import MulliganError
from mulligan.user.messages import Arrived, Reached


@dataclass(eq=False)
class RankRecord:
    """A rank's latest messages. They are kept after its process has died."""

    reached: Reached | None = None
    passed: Arrived | None = None
    """Its message at the last gate that opened."""
    update_changes_private: bool = False
    """Whether any update has changed its private state."""


@dataclass(frozen=True)
class RankState:
    checksum: str
    """Any file of replicated state with this checksum is the rank's."""
    private: bytes


def states_at(step: int, records: Mapping[int, RankRecord]) -> dict[int, RankState]:
    """Raises MulliganError with the reason if some rank's is unknown."""
    return {rank: _state_of(rank, step, records) for rank in sorted(records)}


def _state_of(rank: int, step: int, records: Mapping[int, RankRecord]) -> RankState:
    reached, passed = records[rank].reached, records[rank].passed
    if reached and reached.step == step and reached.private is not None:
        return RankState(reached.checksum, reached.private)
    if passed is None or passed.step != step - 1:
        raise MulliganError(f"rank {rank} has not got to step {step}")
    if reached and reached.step == step:
        return RankState(reached.checksum, passed.private)

    # The same update of the same state by the same gradients has the same result.
    unfinished = f"rank {rank} did not finish its update"
    if passed.step == 0:  # ranks that will become shards are still equal before the first update
        raise MulliganError(f"{unfinished}, and no earlier one has shown that it has a replica")
    if any(record.update_changes_private for record in records.values()):
        raise MulliganError(f"{unfinished}, which changes private state")
    results = {
        other.reached.checksum
        for other in records.values()
        if other.reached and other.reached.step == step and other.passed
        if passed.inputs is not None and other.passed.inputs == passed.inputs
    }
    if len(results) != 1:
        why = "its replicas disagree on the result" if results else "no replica finished the same one"
        raise MulliganError(f"{unfinished}, and {why}")
    return RankState(results.pop(), passed.private)
