"""CUDA's and PyTorch's debugging switches. Each rank sets them after it has imported torch."""

import pytest

from mulligan.job import debug_switches
from tests.harness.cluster import Cluster
from tests.harness.tiers import variation, variations

BLOCKING = {"CUDA_LAUNCH_BLOCKING": "1"}
AT_ITS_LINE = "torch.nn.functional.embedding(index, table) CUDA error: device-side assert triggered"


@pytest.fixture
def switched(cluster):
    def switch(script, variables):
        cluster.clean(script)
        cluster.variables = variables
        return cluster

    yield switch
    cluster.variables = {}


def test_a_blocking_launch_raises_at_its_line_and_a_core_dump_does_not_hide_it(cluster):
    variables = BLOCKING | {"CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1"}
    result = cluster.run("late_assert", ranks=1, environment=variables)
    assert result.lines == ["idle True sum 12.0", AT_ITS_LINE], str(result)
    assert len(result.named("script_error")) == 1 and not result.recoveries
    assert [entry["name"] for entry in result.named("compatibility")] == ["CUDA_ENABLE_COREDUMP_ON_EXCEPTION"]


@pytest.mark.parametrize(
    "name",
    ["CUDA_LAUNCH_BLOCKING", *variations("PYTORCH_NO_CUDA_MEMORY_CACHING", "TORCH_NCCL_BLOCKING_WAIT")],
)
def test_a_job_recovers_under_a_switch(switched, name):
    faults = (
        "kill:rank=1,step=2,phase=backward",
        "nccl:rank=0,step=3,phase=backward",
        "kill:rank=0,step=4,phase=optimizer",
    )
    switched("plain", {name: "1"}).survives("plain", faults=faults)


def test_a_new_proxy_leaves_the_last_ones_log(switched, tmp_path):
    variables = {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": str(tmp_path / "nccl")}
    switched("plain", variables).survives("plain", faults=["kill:rank=1,step=2"])
    first, second = sorted(path.name for path in tmp_path.iterdir())
    assert first == "nccl" and second.removeprefix("nccl.").isdigit()


def test_logs_that_are_no_files_stay_as_they_are():
    logs = {"NCCL_DEBUG_FILE": "/dev/stderr", "CUDA_LOG_FILE": "stdout"}
    assert debug_switches.for_proxy(logs, 1) == logs


@variation
def test_the_hooks_add_no_wait_that_pytorch_would_report(cluster):
    assert cluster.clean("never_waits").count("called a synchronizing CUDA operation") == 2


@variation
def test_a_blocking_wait_raises_when_the_scripts_timeout_is_up(cluster):
    result = cluster.run("lone_barrier", "idle", "async", environment={"TORCH_NCCL_BLOCKING_WAIT": "1"})
    assert result.codes[0] == 1 and "DistBackendError" in result.errors and result.named("timeout"), str(
        result
    )


@variation
def test_a_job_recovers_with_its_collectives_checked():
    with Cluster(gpus=2, environment={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}) as cluster:
        cluster.survives("plain", faults=["kill:rank=1,step=3,phase=backward"])
