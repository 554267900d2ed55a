"""A full /dev/shm, and a host that is short of memory, make a job wait, trim or spill."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from mulligan.host.memory import GIB, KIB, MIB
from tests.harness import cluster as harness
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("full")


def set_available(folder, size):
    """In one write, because the agent may be reading."""
    with open(os.open(folder / "meminfo", os.O_WRONLY | os.O_CREAT), "w") as file:
        file.write(f"MemFree: {size // KIB:12} kB\nCommitLimit: {GIB} kB\nCommitted_AS: 0 kB\n")


@pytest.fixture(scope="module")
def cluster(folder):
    """As in a container: it has a /dev/shm of 64 MiB, and a /proc/meminfo of its own."""
    set_available(folder, 8 * GIB)
    mounts = f"mount -t tmpfs -o size=64M shm /dev/shm && mount --bind {folder}/meminfo /proc/meminfo"
    inside = shlex.quote(f'{mounts} && exec {harness.MULLIGAN} "$@"')
    (program := folder / "mulligan").write_text(f'#!/bin/sh\nexec unshare -m sh -c {inside} sh "$@"\n')
    program.chmod(0o755)
    source, library = Path(__file__).with_name("refused_pages.c"), folder / "refused_pages.so"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library], check=True)
    environment = {"LD_PRELOAD": str(library), "REFUSALS": str(folder / "refusals")}
    flags = "--spill-dir", str(folder), "--snapshot-every", "1000"
    with pytest.MonkeyPatch.context() as patch, Cluster(*flags, gpus=2, environment=environment) as cluster:
        patch.setattr(harness, "MULLIGAN", str(program))
        yield cluster


def test_a_job_goes_on_and_recovers_while_a_neighbour_fills_shared_memory(cluster):
    expected = cluster.clean("full_shm", ranks=1)
    result = cluster.run("full_shm", "/dev/shm", ranks=1, faults=["kill:step=25,phase=backward"])
    assert result.succeeded and result.lines == expected and len(result.recoveries) == 1, str(result)
    assert "filled: No space left on device" in result.errors, str(result)


def test_a_host_that_is_short_of_memory_gets_short_logs_and_snapshots_on_disk(cluster, folder):
    expected = cluster.clean("full_shm", ranks=1)
    set_available(folder, 100 * MIB)
    try:
        run = cluster.start("full_shm", ranks=1, hold_after="step 38 ")
        run.await_lines("step 38 ")
        wait_for(lambda: run.rank(0)["log_bytes"] <= 64 * MIB, "the log to be trimmed")
        os.kill(run.rank(0)["proxy_pid"], signal.SIGKILL)
        result = run.wait()
    finally:
        set_available(folder, 8 * GIB)
    assert result.succeeded and result.lines == expected and len(result.recoveries) == 1, str(result)
    (snapshot,) = result.named("first_snapshot")
    assert snapshot["disk_bytes"] == snapshot["bytes"] > 0
    assert [entry["available_bytes"] for entry in result.named("low_memory")] == [100 * MIB]


@variation
def test_pages_that_are_refused_are_waited_for(cluster, folder):
    expected = cluster.clean("pinned_batches")
    (refusals := folder / "refusals").touch()
    try:
        result = cluster.run("pinned_batches", faults=["kill:rank=1,step=5,phase=backward"])
        refused = set(re.findall(r"(\w+) /memfd:mulligan-(\w+)", refusals.read_text()))
    finally:
        refusals.unlink()
    assert result.succeeded and result.lines == expected and len(result.recoveries) == 1, str(result)
    assert refused == {("allocate", "log"), ("write", "log"), ("write", "catalog"), ("allocate", "private")}
