import functools

import pytest

from tests.harness.cluster import GPT, Cluster


@pytest.fixture(scope="session")
def fault_free():
    """The lines of a script on one node, where nothing fails."""
    with Cluster(gpus=4, environment={"MULLIGAN_SIM_PLACEMENT": "0"}) as cluster:

        @functools.cache
        def lines(ranks, *script):
            return set(cluster.clean(*(script or [GPT]), ranks=ranks))

        yield lines
