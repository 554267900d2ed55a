"""What a validation concludes from its replays."""

from itertools import chain, repeat
from unittest.mock import Mock

import pytest

from mulligan.coordinator.ranks import Group
from mulligan.coordinator.steps.validation import Validation, Validations
from mulligan.protocol.messages import Validated
from mulligan.protocol.points import Point
from mulligan.protocol.trainer import ValidationState

SAME = Validated(same_bits=True, same_read_backs=True, reports=())
OTHER_BITS = Validated(same_bits=False, same_read_backs=True, reports=())
OTHER_READS = Validated(same_bits=True, same_read_backs=False, reports=())
ALL_DIFFERS = Validated(same_bits=False, same_read_backs=False, reports=())


@pytest.mark.parametrize(
    ("lean", "control", "result", "replays"),
    [
        ([SAME], SAME, "passed", 1),
        ([OTHER_BITS], SAME, "failed", 2),
        ([OTHER_READS], SAME, "failed", 2),
        ([ALL_DIFFERS], ALL_DIFFERS, "inconclusive", 2),
        ([ALL_DIFFERS, ALL_DIFFERS, OTHER_BITS], OTHER_BITS, "inconclusive", 4),
        ([ALL_DIFFERS], OTHER_BITS, "failed", 33),
    ],
)
def test_a_point_is_blamed_only_for_what_chance_does_not_explain(lean, control, result, replays):
    """The last of the lean replays' outcomes repeats."""
    job, triage = Mock(), Mock(**{"suspicion_of.return_value": None, "reports_of.return_value": {}})
    rank = Mock(number=0, rank=0, is_helper=False, validation=ValidationState(), shared=Mock(iteration=2))
    validations, group, outcomes = Validations(job, triage), Group([rank]), chain(lean, repeat(lean[-1]))
    validations._validations[0] = validation = Validation({0: (Point(), Point())}, is_sample=True)
    validations.saved(group, committed=True)
    while (is_control := rank.send.call_args.args[0].control) is not None:
        validations.on_validated(rank, control if is_control else next(outcomes), group)
    assert (job.journal.write.call_args.kwargs["result"], len(validation.rounds[0])) == (result, replays)
