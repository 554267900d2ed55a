"""GPUs that go for good, or keep failing."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from mulligan.errors import MulliganError
from mulligan_sim import machine
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation, variations

_OTHER_PROGRAM = """
import ctypes, sys
cuda = ctypes.CDLL(sys.argv[1])
for gpu in sys.argv[2:]:
    assert not cuda.cudaSetDevice(int(gpu))
    assert not cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(4096))
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def other_program(cluster, *gpus):
    """It is no part of the job, and leaves plenty of room."""
    command = sys.executable, "-c", _OTHER_PROGRAM, machine.LIBRARY, *map(str, gpus)
    environment = os.environ | machine.device_environment(cluster.job_dir / "simulator")
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        yield


def test_lost_gpus_move_to_the_spares_until_none_is_left(tmp_path):
    hook = (
        f'echo "$MULLIGAN_GPU_UUID,$MULLIGAN_GPU,$MULLIGAN_XID,$MULLIGAN_RETIRED" >> {tmp_path}/bad; exit 3'
    )
    with Cluster("--spare-gpus", "3", "--on-bad-gpu", hook, gpus=2) as cluster:
        expected = cluster.clean("plain")
        result = cluster.survives("plain", faults=["lost:rank=1,step=4,phase=backward"])
        assert [(entry["fault"], entry["source"]) for entry in result.recoveries] == [("lost", "peer")]
        assert [(entry["retired"], entry["gpu"]) for entry in result.named("moved")] == [(1, 2)]

        # NVML alone can tell of these two: the job is idle.
        run = cluster.start("plain", hold_after="step 3")
        run.await_lines("step 3")
        assert run.rank(1)["gpu"] == 2
        cluster.sabotage("ecc", 0)
        wait_for(lambda: run.events("recovered"), "the recovery from the ECC error")
        cluster.sabotage("vanish", 2)
        wait_for(lambda: run.events("moved"), "the move from the vanished GPU")
        result = run.wait()
        assert result.lines == expected and {entry["source"] for entry in result.recoveries} == {"peer"}, str(
            result
        )

        cluster.sabotage("flaky", 0)
        result = cluster.run("plain", environment={"STEPS": "30"})
        assert result.succeeded and [entry["retired"] for entry in result.named("moved")] == [0], str(result)
        assert result.lines[:8] == expected[:8]

        result = cluster.run("plain", faults=["lost:rank=0,step=3"])
        assert result.codes is None and "no spare is left" in result.named("stopped")[0]["reason"], str(
            result
        )
        assert "Traceback" not in result.errors + result.said

        # The hook has heard of each, and of the last although that ended the job.
        uuids = cluster.events()[0]["gpus"]
        told = [line.split(",") for line in (tmp_path / "bad").read_text().splitlines()]
        assert all(uuid == uuids[int(gpu)] for uuid, gpu, *_ in told) and [uuids[0], "0", "48", "0"] in told
        assert [gpu for _, gpu, _, retired in told if retired == "1"] == ["1", "2", "0", "4"]
        assert "failed with status 3" in result.said


@pytest.mark.parametrize("flags", ["--spare-gpus=1", *variations("--share-gpus")])
def test_a_new_proxy_finds_its_gpu_behind_a_lost_one(flags):
    """The driver reads CUDA_VISIBLE_DEVICES only as far as a GPU that has fallen off the bus."""
    with Cluster(flags, gpus=2) as cluster:
        expected = cluster.clean("plain")
        run = cluster.start("plain", hold_after="step 3")
        run.await_lines("step 3")
        cluster.sabotage("vanish", 0)
        wait_for(lambda: run.events("recovered") or cluster.has_reply(), "the move")
        for count in (1, 2):  # the first may get a standby whose driver has started before the loss
            os.kill(run.rank(1)["proxy_pid"], signal.SIGKILL)
            wait_for(lambda at=count: run.events("recovered")[at:] or cluster.has_reply(), "the recovery")
        assert run.rank(1)["gpu"] == 1
        result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert [each["fault"] for each in result.named("fault")] == ["lost", "kill", "kill"], str(result)


@variation
def test_a_job_whose_only_gpu_is_lost_before_it_is_used_gets_another():
    with Cluster(gpus=2, environment={"MULLIGAN_SIM_PLACEMENT": "0"}) as cluster:
        cluster.variables["CUDA_VISIBLE_DEVICES"] = "0"
        expected = cluster.clean("plain", ranks=1)
        cluster.sabotage("vanish", 0)
        wait_for(lambda: any(each["event"] == "bad_gpu" for each in cluster.events()), "the loss")
        result = cluster.run("plain", ranks=1)
    assert result.succeeded and result.lines == expected, str(result)
    assert [(each["retired"], each["gpu"]) for each in result.named("moved")] == [(0, 1)], str(result)


@variation
def test_a_move_changes_the_order_of_sums_and_says_so():
    with Cluster("--spare-gpus", "1", gpus=3) as cluster:
        expected = cluster.clean("plain", ranks=3)
        result = cluster.run("plain", ranks=3, faults=["lost:rank=0,step=3"])
        assert result.succeeded and "may round differently" in result.said, str(result)
        assert result.lines[:3] == expected[:3] and result.lines[-1] != expected[-1]
        assert len({line for line in result.lines if line.startswith("digest")}) == 1


@variation
def test_max_recoveries_bounds_it_all():
    with Cluster("--max-recoveries", "2", gpus=2) as cluster:
        result = cluster.run("plain", faults=[f"sticky:rank=1,step={step}" for step in (3, 4, 5)])
        assert len(result.recoveries) == 2 and result.codes is None, str(result)
        assert "--max-recoveries 2" in result.named("stopped")[0]["reason"]


@variation
def test_an_unused_gpu_replaces_a_lost_one_also_for_the_processes_that_start_later():
    with Cluster(gpus=3, environment={"MULLIGAN_SIM_PLACEMENT": "0"}) as cluster:
        first = cluster.survives("plain", faults=["lost:rank=1,step=4,phase=backward"])
        assert [(each["retired"], each["gpu"]) for each in first.named("moved")] == [(1, 2)], str(first)
        run = cluster.start("plain", hold_after="step 3")
        run.await_lines("step 3")
        assert run.rank(1)["gpu"] == 2
        again = run.wait()
    assert again.succeeded and again.lines == first.lines and not again.named("fault"), str(again)


@variation
def test_a_later_process_that_asks_for_the_gpu_that_a_rank_has_taken_gets_another():
    with Cluster(gpus=4, environment={"MULLIGAN_SIM_PLACEMENT": "0"}) as cluster:
        expected = cluster.clean("late_evaluator")
        run = cluster.start("late_evaluator", faults=["lost:rank=1,step=1"], hold_after="step 5")
        run.await_lines("step 5")
        status = cluster.client.status()
        assert [each["gpu"] for each in (*status["ranks"], *status["helpers"])] == [0, 3, 2], status
        result = run.wait()
        assert result.succeeded and result.lines == expected, str(result)


def test_a_gpu_that_another_program_uses_is_never_taken():
    with Cluster("--spare-gpus", "1", gpus=4) as cluster:
        run = cluster.start("plain", hold_after="step 3")
        run.await_lines("step 3")
        with other_program(cluster, 3, 4):
            with pytest.raises(MulliganError, match="GPU 3 is in use by another program; free GPUs: 2"):
                cluster.client.migrate(1, 3)
            cluster.sabotage("vanish", 1)
            wait_for(lambda: run.events("recovered"), "the recovery")
            assert run.rank(1)["gpu"] == 2
            cluster.sabotage("vanish", 2)
            wait_for(lambda: cluster.process.poll() is not None, "the job's end")
        assert len(run.events("moved")) == 1, cluster.said()
        assert "another program is using GPU 3, GPU 4" in cluster.said()
