import pytest

from mulligan.errors import MulliganError
from mulligan.user.agent.planner import RankRecord, RankState, states_at
from mulligan.user.messages import Arrived, Reached


def updated(step=5, inputs="inputs", result="new", private=None):
    return RankRecord(
        Reached(step + 1, result, private), Arrived(step, inputs, b"theirs"), private is not None
    )


def updating(step=5, inputs="inputs"):
    return RankRecord(Reached(step, "old", None), Arrived(step, inputs, b"own"))


def test_a_rank_that_finished_its_update_speaks_for_itself():
    states = states_at(6, {0: updated(), 1: updated(result="shard", private=b"after")})
    assert states == {0: RankState("new", b"theirs"), 1: RankState("shard", b"after")}


def test_one_that_did_not_gets_its_replicas_result_and_its_own_private_state():
    records = {0: updated(inputs="other", result="shard"), 1: updated(), 2: updating()}
    assert states_at(6, records)[2] == RankState("new", b"own")


@pytest.mark.parametrize(
    ("step", "records", "reason"),
    [
        (6, [updating(), updating()], "no replica finished"),
        (6, [updating(inputs="other"), updated()], "no replica finished"),
        (6, [updating(inputs=None), updated(inputs=None)], "no replica finished"),
        (6, [updating(), updated(), updated(result="other")], "disagree"),
        (6, [updating(), updated(private=b"changed")], "changes private state"),
        (1, [updating(0), updated(0)], "no earlier one"),
        (6, [updating(4), updated()], "has not got to step 6"),
        (6, [RankRecord(), updated()], "has not got to step 6"),
    ],
)
def test_nothing_is_guessed(step, records, reason):
    with pytest.raises(MulliganError, match=reason):
        states_at(step, dict(enumerate(records)))
