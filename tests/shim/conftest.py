import pytest

from tests.harness.cluster import Cluster


@pytest.fixture(scope="package")
def cluster():
    with Cluster("--snapshot-every", "2", gpus=2, environment={"STEPS": "6"}) as cluster:
        yield cluster
