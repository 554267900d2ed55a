"""A script's native code can write over the log. That must do no harm, or end in a reason."""

import os
import random
import signal
import struct
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from mulligan._native import ffi, lib

from mulligan.calls import decode
from mulligan.checkpoints.export import description
from mulligan.errors import MulliganError
from mulligan.job import journal
from mulligan.protocol.channel import DamagedLog
from tests.harness.cluster import MULLIGAN, TIMEOUT, Cluster, wait_for
from tests.harness.logs import Recording, channel_of, covered_bytes, forge_checksum, log_of
from tests.harness.tiers import variation, variations

EDGES = 0, 1, 8, 16, 24, 255, 4096, 65536, 2**31 - 1, 2**31, 2**32 - 8, 2**32 - 1
# Of a record's header: where, and what no record has there.
IMPOSSIBLE = [
    (8, bytes(16)),
    (8, struct.pack("I", 0)),
    (8, struct.pack("I", 28)),
    (8, struct.pack("I", 2**32 - 8)),
    (12, struct.pack("H", lib.MG_OP_COUNT)),
    (12, struct.pack("H", lib.MG_OP_layout)),
    (14, bytes([lib.MG_MAX_DEVICES])),
    (15, b"\x80"),
    (20, struct.pack("I", lib.MG_FIRST_SERVICE_SLOT)),
]


def held(cluster, ranks=2):
    run = cluster.start("plain", ranks=ranks, hold_after="step 2")
    run.await_lines("step 2")
    return run


@pytest.fixture(scope="module")
def cluster():
    # No later snapshot, or a replay might begin after the damage.
    flags = "--snapshot-every", "1000", "--hang-timeout", "10"
    with Cluster(*flags, gpus=2, environment={"STEPS": "4"}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def recording(cluster):
    run = held(cluster)
    recorded = Recording.of(run.pids[0])
    assert run.wait().succeeded
    return recorded


@pytest.fixture
def channel(recording):
    with recording.channel() as channel:
        yield channel


def spans(channel, start=0):
    """Each record's start and end, by its call, so that rare calls are damaged as often as launches."""
    found = {}
    for position, record in channel.records(start, channel.fields.tail):
        found.setdefault(record.op, []).append((position, position + record.size))
    return list(found.values())


def decoded(channel, start, end):
    return [
        decode.describe(channel, call)
        for position, record in channel.records(start, end)
        for call in decode.calls_in(channel, position, record)
    ]


def scribble(dice, memory, start, end):
    at = dice.randrange(start, min(end, start + dice.choice([16, 64, 256])), 4)
    flipped = int.from_bytes(memory[at : at + 4], "little") ^ 1 << dice.randrange(32)
    memory[at : at + 4] = struct.pack("I", dice.choice([flipped, dice.choice(EDGES), dice.getrandbits(32)]))


def outcome(work, *arguments):
    try:
        work(*arguments)
    except DamagedLog:
        return "refused"
    return "read"


def test_an_impossible_header_is_refused_with_its_position(channel, recording):
    names = {call["name"] for call in decoded(channel, 0, channel.fields.tail)}
    assert names >= {"cudaLaunchKernel", "ncclAllReduce", "optimizerStepEnd", "cudaMalloc"}
    for (start, end), *_ in spans(channel):
        for offset, data in IMPOSSIBLE:
            log_of(channel)[start + offset : start + offset + len(data)] = data
            forge_checksum(channel, start, end)
            with pytest.raises(DamagedLog, match=f"damaged at position {start}:"):
                decoded(channel, start, channel.fields.tail)
            log_of(channel)[start:end] = recording.log[start:end]


def test_a_flip_of_any_bit_of_any_call_is_refused(channel):
    log = memoryview(log_of(channel))
    for (start, _), *_ in spans(channel):
        for bit in range(8 * min(covered_bytes(channel.record(start)), 400)):
            log[start + bit // 8] ^= 1 << bit % 8
            assert outcome(channel.record, start) == "refused", (start, bit)
            log[start + bit // 8] ^= 1 << bit % 8
        assert outcome(channel.record, start) == "read"


def test_a_record_that_was_copied_over_another_is_refused(channel):
    (first, end), (second, _), *_ = next(
        each for each in spans(channel) if channel.record(each[0][0]).op == lib.MG_OP_update_begin
    )
    log_of(channel)[second : second + end - first] = log_of(channel)[first:end]
    assert outcome(channel.record, second) == "refused"


def test_simple_changes_give_different_checksums():
    """A weak one lets two flips cancel, or two parts trade places, where most words are zero."""
    words = [0] + [1 << bit for bit in range(512)]
    inputs = {(first ^ second).to_bytes(64, "little") for first in words for second in words}
    inputs |= {bytes([1] * size) for size in range(64)} | {bytes(size) for size in range(64)}
    assert len({lib.mg_log_checksum(each, len(each), 0) for each in inputs}) == len(inputs)


@pytest.mark.parametrize("seed", [0, *variations(*range(1, 20))])
def test_a_damaged_record_is_decoded_or_refused(channel, recording, seed):
    dice, places, outcomes, log = random.Random(seed), spans(channel), Counter(), log_of(channel)
    for _ in range(5000):
        start, end = dice.choice(dice.choice(places))
        for _ in range(dice.randint(1, 3)):
            scribble(dice, log, start, end)
        forge_checksum(channel, start, end)
        outcomes[outcome(decoded, channel, start, end)] += 1
        log[start:end] = recording.log[start:end]
    assert min(outcomes["refused"], outcomes["read"]) > 500, outcomes


def test_reading_from_any_position_ends(channel):
    dice, tail = random.Random(0), channel.fields.tail
    for start in [-8, 3, tail, 2**64 - 8, *(dice.randrange(0, tail, 4) for _ in range(300))]:
        end = dice.choice([start + 64, start + 4096, tail + 8, 2**64])
        channel.fields.tail = dice.choice([tail, 0, 2**64 - 1])
        outcome(decoded, channel, start, end)
    channel.fields.tail = 2**64 - 8
    assert outcome(decoded, channel, 0, channel.fields.tail) == "refused"


def test_a_damaged_kernel_entry_is_decoded_or_refused(channel):
    dice, outcomes = random.Random(0), Counter()
    launches = next(each for each in spans(channel) if channel.record(each[0][0]).op == lib.MG_OP_launch)
    for _ in range(1000):
        start, end = dice.choice(launches)
        entry = ffi.buffer(channel.fields.kernels + channel.record(start, "launch").function.kernel)
        before = entry[:]
        scribble(dice, entry, 0, len(entry))
        outcomes[outcome(decoded, channel, start, end)] += 1
        entry[:] = before
    assert min(outcomes["refused"], outcomes["read"]) > 100, outcomes


def test_a_damaged_description_is_read_or_refused(channel, recording):
    position = max(
        at for at, record in channel.records(0, len(recording.log)) if record.op == lib.MG_OP_update_end
    )
    mark, dice, outcomes = channel.record(position, "update_end"), random.Random(0), Counter()
    end, at, size = position + mark.record.size, mark.template_at, mark.template_bytes
    header = description.STATE_HEADER.pack(end, mark.step, at, size, mark.words)
    state = header + recording.log[end - 8 * mark.words : end]
    assert description.describe(state, channel, end)["tensors"]
    for _ in range(500):
        template = bytearray(recording.catalog[at : at + size])
        template[dice.randrange(size)] = dice.choice(b'0189-."[]{},\0\xff')
        os.pwrite(channel.catalog, template + recording.catalog[at + size : at + size + 8], at)
        if template != recording.catalog[at : at + size]:
            assert outcome(description.describe, state, channel, end) == "refused"
        os.pwrite(
            channel.catalog, struct.pack("Q", lib.mg_log_checksum(bytes(template), size, at)), at + size
        )
        outcomes[outcome(description.describe, state, channel, end)] += 1
    assert min(outcomes["refused"], outcomes["read"]) > 10, outcomes


def damage_the_end(job, tail_moves_by):
    with channel_of(job.client.status()["ranks"][0]["trainer_pid"]) as channel:
        tail = channel.fields.tail
        log_of(channel)[tail : tail + 64] = b"\xab" * 64
        channel.fields.tail = tail + tail_moves_by
        lib.mg_interrupt(channel.fields)  # or the proxy sleeps for a second first
    return tail


@pytest.mark.parametrize("tail_moves_by", variations(64, 4, -8, 2**40))
def test_damage_at_the_end_of_the_log_stops_the_job_with_no_recovery(job, tail_moves_by):
    job.begin()
    tail = damage_the_end(job, tail_moves_by)
    job.process.wait(TIMEOUT)
    _, said = job.process.communicate(timeout=TIMEOUT)
    assert f"the log is damaged at position {tail}:" in said and "Traceback" not in said, said
    assert job.process.returncode == 1 and not recoveries_of(job)


def test_damage_sends_a_job_back_to_its_checkpoint(job):
    job.begin()
    job.client.checkpoint()
    damage_the_end(job, 64)
    assert wait_for(lambda: recoveries_of(job), "the rewind") == [("damage", "disk")]
    job.finish()


def recoveries_of(job):
    entries = journal.read(job.journal)
    return [(entry["fault"], entry["source"]) for entry in entries if entry["event"] == "recovered"]


def last_of(channel, name, is_wanted=lambda call: True):
    places = (
        at for at, each in channel.records(0, channel.fields.tail) if each.op == getattr(lib, f"MG_OP_{name}")
    )
    return max(at for at in places if is_wanted(channel.record(at, name)))


@pytest.mark.parametrize(
    ("name", "is_lent", "offset", "flaw"),
    [
        ("cudaMemsetAsync", False, ffi.offsetof("mg_cudaMemsetAsync", "value"), "a record"),
        ("upload", False, ffi.sizeof("mg_upload") + 2, "an upload's bytes"),
        ("upload", True, 1 << 20, "an upload's bytes"),
        ("download", False, ffi.offsetof("mg_download", "data_checksum") + 8, "what was kept of an answer"),
    ],
)
def test_a_replay_trusts_no_byte_without_its_checksum(job, name, is_lent, offset, flaw):
    job.environment["MULLIGAN_CRIU"] = "none"  # so that no time goes on saving it
    job.begin(script="copies")
    rank = job.client.status()["ranks"][0]
    with channel_of(rank["trainer_pid"]) as channel:
        start = last_of(channel, name, lambda call: bool(getattr(call, "lent", 0)) == is_lent)
        memoryview(log_of(channel))[start + offset] ^= 1
    os.kill(rank["proxy_pid"], signal.SIGKILL)
    job.process.wait(TIMEOUT)
    _, said = job.process.communicate(timeout=TIMEOUT)
    assert job.process.returncode == 1 and f"the log is damaged at position {start}: {flaw}" in said, said


def test_the_script_cannot_write_what_the_proxy_has_noted(cluster):
    run = held(cluster, ranks=1)
    writable = 0
    for line in Path(f"/proc/{run.pids[0]}/maps").read_text().splitlines():
        addresses, access, offset, *_ = line.split()
        if "mulligan-channel" in line and "w" in access:
            low, high = (int(each, 16) for each in addresses.split("-"))
            writable = max(writable, int(offset, 16) + high - low)
    assert run.wait().succeeded
    assert (
        0 < writable <= min(ffi.offsetof("mg_channel", name) for name in ("head", "reached", "done", "comms"))
    )


@pytest.mark.parametrize("ranks", [2, *variations(1)])
def test_damage_that_only_a_validation_meets_does_no_harm(cluster, ranks):
    expected, result = cluster.clean("stray_write", ranks=ranks), cluster.run("stray_write", 1, ranks=ranks)
    assert result.succeeded and result.lines == expected and "scribbled" in result.errors, str(result)
    assert [entry["fault"] for entry in result.recoveries] == ["damage"], str(result)


def test_damage_before_the_recovery_point_does_no_harm(cluster):
    result = cluster.run("stray_write", 2, faults=["kill:rank=0,step=3,phase=backward"])
    assert result.lines == cluster.clean("stray_write") and "scribbled" in result.errors, str(result)
    assert [entry["source"] for entry in result.recoveries] == ["peer"], str(result)


def test_a_stray_write_to_an_old_batch_is_named_and_never_trained_on(cluster, tmp_path):
    result = cluster.run("stray_write", 2, ranks=1, faults=["kill:step=3,phase=backward"])
    assert result.codes is None and "scribbled" in result.errors and not result.recoveries, str(result)
    assert "an upload's bytes do not have their checksum" in result.named("stopped")[0]["reason"], str(result)
    assert [entry["step"] for entry in result.named("checkpoint")] == [2], str(result)
    subprocess.run([MULLIGAN, "export", "--job-dir", cluster.job_dir, "-o", tmp_path / "out.pt"], check=True)


@variation
@pytest.mark.parametrize("seed", range(5))
def test_a_replay_that_meets_damage_stops_the_job_at_once(cluster, seed):
    dice, run = random.Random(seed), held(cluster, ranks=1)
    proxy = run.rank(0)["proxy_pid"]
    with channel_of(run.pids[0]) as channel:
        start, _ = dice.choice(dice.choice(spans(channel, channel.fields.previous_step_start)))
        offset, data = dice.choice(IMPOSSIBLE)
        log_of(channel)[start + offset : start + offset + len(data)] = data
    with pytest.raises(MulliganError, match=f"^the log is damaged at position {start}:"):
        cluster.client.read_log(0)
    assert cluster.client.status()["state"] == "running"
    os.kill(proxy, signal.SIGKILL)
    cluster.process.wait(TIMEOUT)
    result = run.wait()
    assert f"the log is damaged at position {start}:" in result.named("stopped")[0]["reason"], str(result)
    assert [entry["fault"] for entry in result.named("fault")] == ["kill", "damage"], str(result)
    assert not result.recoveries, str(result)
    assert "Traceback" not in result.said, str(result)


@variation
def test_whatever_a_replay_meets_the_job_ends_and_the_agent_stands(cluster):
    outcomes = Counter()
    for seed in range(24):
        dice, run = random.Random(seed), held(cluster, ranks=1 + seed % 2)
        proxy = run.rank(0)["proxy_pid"]
        with channel_of(run.pids[0]) as channel:
            places = spans(channel, channel.fields.previous_step_start)
            start, end = dice.choice(dice.choice(places))
            scribble(dice, log_of(channel), start, end)
            forge_checksum(channel, start, end)
        os.kill(proxy, signal.SIGKILL)
        said = (result := run.wait()).said
        assert "internal error" not in said and "Traceback" not in said, f"seed {seed}: {result}"
        outcomes["the log is damaged" in said] += 1
    assert outcomes[True] and outcomes[False], outcomes
