"""A fast log keeps its pages for its next lap, and gives them back without harm to what it holds."""

import os
import signal

import pytest

from mulligan.agent import log_pages
from mulligan.agent.trainer import new_files
from mulligan.host.memory import MIB
from mulligan.protocol.channel import Channel
from tests.harness.cluster import Cluster
from tests.harness.logs import channel_of, log_of
from tests.harness.tiers import variation

SIZE = 16 * MIB


class Log:
    def __init__(self, files):
        self.file, self.channel = files.log, Channel(files.channel, files.log, files.catalog)
        self.shared, self.now = self.channel.fields, 0.0
        self.shared.log_limit = SIZE

    def append(self, mibs):
        for _ in range(mibs):
            os.pwrite(self.file, b"x" * MIB, self.shared.tail % SIZE)
            self.shared.claimed = self.shared.tail = self.shared.tail + MIB

    @property
    def mibs(self):
        return os.fstat(self.file).st_blocks * 512 // MIB

    def is_whole(self):
        kept = range(self.shared.head, self.shared.tail, MIB)
        return all(log_of(self.channel)[at % SIZE] == b"x" for at in kept)


@pytest.fixture
def log(monkeypatch):
    log = Log(files := new_files(SIZE))
    monkeypatch.setattr(log_pages, "_FAST_BYTES", 4 * MIB)
    monkeypatch.setattr(log_pages.time, "monotonic", lambda: log.now)
    log.pages = log_pages.LogPages(log.channel)
    yield log
    log.channel.close()
    for file in files:
        os.close(file)


def test_a_slow_log_gives_back_what_is_trimmed(log):
    log.append(3)
    log.pages.trim(2 * MIB)
    assert log.mibs == 1 and not log.pages.kept_bytes and log.is_whole()


@pytest.mark.parametrize("why", ["slow", "short of memory", "dumped"])
def test_a_fast_log_keeps_its_pages_until_it_is(log, why):
    for _ in range(4):
        log.append(7)
        log.pages.trim(log.shared.tail - 2 * MIB)
        log.pages.review()
    assert log.mibs == 16 and log.pages.kept_bytes == 14 * MIB
    assert (log.shared.kept_from, log.shared.kept_until) == (SIZE, log.shared.head + SIZE)
    log.append(3)
    log.shared.claimed += MIB  # a record that is being written
    if why == "slow":
        log.now += 60
        log.pages.review()
    elif why == "short of memory":
        log.shared.log_limit = SIZE - MIB
        log.pages.review()
    else:
        log.pages.release()
    assert log.mibs == 6 and not log.pages.kept_bytes and log.is_whole() and not log.shared.is_releasing
    assert log.shared.kept_until == log.shared.claimed


@variation
def test_inputs_are_replayed_from_pages_that_held_earlier_ones():
    """The script itself checks the sum of all its inputs."""
    with Cluster("--log-budget", "256MiB", "--snapshot-every", "1000", "--no-validate", gpus=1) as cluster:
        run = cluster.start("large_inputs", ranks=1, hold_after="step 15 ")
        run.await_lines("step 15 ")
        with channel_of(run.pids[0]) as channel:
            assert 0 < channel.fields.kept_from < channel.fields.tail - 64 * MIB < channel.fields.kept_until
        os.kill(run.rank(0)["proxy_pid"], signal.SIGKILL)
        result = run.wait()
    assert result.succeeded and [entry["source"] for entry in result.recoveries] == ["memory"], str(result)
