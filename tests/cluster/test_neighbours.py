"""With --redundant-stages, a stage's copy waits at its neighbour's node."""

import os
import signal

from tests.harness.cluster import script_path
from tests.harness.descriptors import open_files
from tests.harness.nodes import nodes
from tests.harness.tiers import variation

PIPELINE = script_path("send_and_receive")


def await_copies(job, neighbours, step):
    """Until those neighbours have all of their stages' snapshots of that step."""

    def have_come():
        ranks = job.client.status()["ranks"]
        found = [
            (each["neighbour"], each["neighbour_step"], each["neighbour_lacking_bytes"]) for each in ranks
        ]
        return found == [(each, step, 0) for each in neighbours] and ranks

    return job.until(have_come, "the copies")


def copies_at(job, holder):
    agent = job.events("started", holder)[0]["agent_pid"]
    return open_files(agent, "mirror-pool")


def damage_copy(job, holder):
    (pool,) = copies_at(job, holder)
    with pool.open("r+b") as file:
        data = file.read()
        file.seek(at := len(data) - len(data.lstrip(b"\0")))
        file.write(bytes([data[at] ^ 0x40]))


def test_a_stage_goes_on_from_its_copy_and_only_a_damaged_chunk_is_sent(tmp_path, fault_free):
    with nodes(tmp_path, 2) as job:
        job.hold(4, 6)
        job.run("--redundant-stages", "--snapshot-every=1000", script=(PIPELINE, "large"))
        job.await_step(4)
        snapshot_bytes = await_copies(job, [1, 0], step=2)[1]["snapshot_bytes"]
        damage_copy(job, holder=0)
        job.sabotage(1, "vanish", 0)
        assert job.await_event("recovered")["replayed_ranks"] == [1], job
        assert [(each["node"], each["shared"]) for each in job.events("moved")] == [("host0", True)], job
        log, state = job.events("mirror_filled")
        assert log["sent_bytes"] < log["found_bytes"] / 4, job
        assert 0 < state["sent_bytes"] < snapshot_bytes / 8 < state["found_bytes"] / 6, job
        job.release(4)
        job.await_step(6)
        job.sabotage(1, "repair", 0)
        job.await_event("migrated")
        await_copies(job, [1, 0], job.client.status()["ranks"][1]["snapshot_step"])
        assert len(copies_at(job, holder=0)) == 1, job
        job.release(6)
        assert job.wait() == {0: 0, 1: 0}, job
        assert set(job.lines()) == fault_free(2, PIPELINE, "large") and not job.events("copy_failed"), job


@variation
def test_the_job_notices_no_lost_copy_and_a_new_coordinator_keeps_the_others(tmp_path, fault_free):
    script = PIPELINE, "deep", "eager"  # so NCCL's simulated traffic all goes through host0
    with nodes(tmp_path, 4) as job:
        job.hold(4)
        job.run("--redundant-stages", "--snapshot-every=1000", script=script)
        job.await_step(4)
        await_copies(job, [1, 0, 3, 2], step=2)
        job.hosts[2].shell(f"ip route add blackhole {job.hosts[3].address}")
        await_copies(job, [1, 0, 1, 1], step=2)
        assert {each["ranks"][0] for each in job.events("copy_failed")} == {2, 3}, job
        told = len(job.events("neighbours"))
        os.kill(job.client.status()["coordinator_pid"], signal.SIGKILL)
        assert job.await_event("neighbours", told + 1)["neighbours"][:3] == [1, 0, 1], job
        job.release(4)
        assert job.wait() == dict.fromkeys(range(4), 0), job
        assert set(job.lines()) == fault_free(4, *script) and not job.events("fault"), job
