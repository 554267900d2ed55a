"""`make test` has one case of each behaviour, to stay within its time. `make soak` adds the variations."""

import pytest

variation = pytest.mark.variation


def variations(*cases):
    return [pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=variation) for case in cases]
