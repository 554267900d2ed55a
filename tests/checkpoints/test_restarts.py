"""A launcher's own restarts, and the NCCL ids that outlive them."""

import os
import signal

from tests.harness.cluster import Cluster, script_path, wait_for
from tests.harness.shell import TWO_RANKS, Shell
from tests.harness.tiers import variation


def test_an_id_that_cannot_work_and_a_peer_that_has_exited_give_nccls_errors():
    with Cluster(gpus=2, environment={"GLOO_SOCKET_IFNAME": "lo"}) as cluster:
        run = cluster.start("nccl_ids", hold_after="ready")
        run.await_lines("ready")
        os.kill(run.rank(1)["proxy_pid"], signal.SIGKILL)  # a replay must be refused as the first run was
        wait_for(lambda: run.events("recovered"), "the recovery")
        result = run.wait()
        assert result.succeeded and "refused True" in result.lines, str(result)
        assert result.said.count("was given a stale NCCL id") == result.errors.count("maker has exited") == 2
        assert "for rank 1 to join a new communicator of 2, and that has exited" in result.said


@variation
def test_a_restarted_rank_that_reads_the_last_attempts_id_gets_nccls_error(tmp_path):
    shell, command = (
        Shell(tmp_path),
        (*TWO_RANKS, "--max-restarts=1", script_path("accidents"), "segv", "none"),
    )
    done = shell.call("run", "--sim-gpus", 2, "--", *command)
    assert done.returncode == 1 and "a stale NCCL id" in done.stderr and "ncclRemoteError" in done.stderr, (
        done
    )
    ends = [each for each in shell.json("events") if each["event"] in ("exited", "restarted")]
    seen = [each.get("signal") or each.get("exit_code") or each["event"] for each in ends]
    assert seen == [signal.SIGSEGV, signal.SIGTERM, "restarted", 1, signal.SIGTERM], done.stderr
    assert done.stderr.count("'s trainer") == 2
