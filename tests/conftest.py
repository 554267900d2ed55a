import pytest

pytest.register_assert_rewrite("tests.harness.cluster", "tests.soak.campaigns")
