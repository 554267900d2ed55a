"""A checkpoint writes only what has changed, and is whole by itself all the same."""

import errno
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from mulligan._native import ffi, lib

from mulligan.checkpoints import device_state, replicas
from mulligan.checkpoints.chunks import read_index
from mulligan.checkpoints.draft import Draft
from mulligan.checkpoints.export.memory import DeviceMemory
from mulligan.checkpoints.manifest import Manifest, SavedRank
from mulligan.checkpoints.store import Store, open_verified, write_manifest
from mulligan.coordinator.checkpointing.writing import choose_leaders
from mulligan.errors import MulliganError
from mulligan.host.memory import MIB
from mulligan.host.progress import Progress
from mulligan.protocol.points import Block
from mulligan.protocol.pool import NO_FILE, Pool
from tests.checkpoints.test_storage import HARM, killed_at
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation

SMALL = 1 << 16
random = np.random.default_rng(0)


def noise(size=SMALL):
    return np.frombuffer(random.bytes(size), np.uint8).copy()


def checksum(block):
    return lib.mg_checksum(ffi.from_buffer(block), len(block))


def save(store, *ranks, checksum=checksum, pairing=None, kept=2):
    """Each rank is a list of blocks. Returns the bytes written, and the damage found."""
    with open(os.memfd_create("pool"), "wb", buffering=0) as file, store.writing() as folder:
        pieces, pool = [[] for _ in ranks], Pool(file.fileno(), NO_FILE)
        for own, blocks in zip(pieces, ranks, strict=True):
            for index, block in enumerate(blocks):
                own.append(
                    device_state.Piece(Block(index << 32, len(block)), checksum(block), pool, file.tell())
                )
                file.write(block)
        writer = device_state.Writer((rank, piece) for rank, own in enumerate(pieces) for piece in own)
        draft, last = Draft(folder, Progress()), next((path for path, _ in store.manifests()), None)
        writer.write(draft, last, pairing or replicas.Pairing())
        saved = tuple(SavedRank(rank, 0, writer.extents(own), None) for rank, own in enumerate(pieces))
        write_manifest(folder, Manifest("job", 0, 0.0, "test", {}, saved, {}, {}, ()), draft.sums)
        written = draft.new_bytes("device/*.bin")
        store.commit(folder)
        store.expire("job", kept, ())
    return written, draft.damaged


def holds(checkpoint, *ranks):
    memory = DeviceMemory(open_verified(checkpoint))
    found = [
        [memory.read(rank, (), each.address, each.bytes) for each in rank.memory] for rank in memory.ranks
    ]
    return found == [[block.tobytes() for block in blocks] for blocks in ranks]


def newest(store):
    return store.checkpoints()[-1]


def data_files(checkpoint):
    return sorted(checkpoint.glob("device/*.bin"))


def change_rows(block, width, count):
    rows = block[: len(block) // width * width].reshape(-1, width)
    rows[random.permutation(len(rows))[:count]] = noise(count * width).reshape(-1, width)
    return count * width


@pytest.mark.parametrize(("width", "count"), [(64, 600), (200, 50), (512, 3), (512, 5000), (4096, 900)])
def test_scattered_rows_cost_little_more_than_their_bytes_and_replicas_nothing(tmp_path, width, count):
    store, blocks = Store(tmp_path), [noise(4 * MIB), noise(MIB + 3), noise(5), np.zeros(MIB, np.uint8)]
    assert save(store, blocks, blocks) == (5 * MIB + 8, {})
    for _ in range(2):
        changed = change_rows(blocks[0], width, count)
        written, _ = save(store, blocks, blocks)
        assert holds(newest(store), blocks, blocks)
        assert 0.9 * changed < written < 1.2 * changed


def test_equal_checksums_prove_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("mulligan.checkpoints.chunk_writer.check", lambda *_: None)
    store = Store(tmp_path)
    for _ in range(2):
        ranks = [noise(), noise()], [noise()]
        save(store, *ranks, checksum=lambda _: 7)
        assert holds(newest(store), *ranks)


def test_a_host_copy_that_has_changed_is_not_saved(tmp_path):
    with pytest.raises(MulliganError, match=r"copy of device memory has changed \(rank 0 at 0x0"):
        save(Store(tmp_path), [noise()], checksum=lambda _: 7)


def test_a_long_chain_stays_right_and_small(tmp_path):
    store, blocks = Store(tmp_path), [noise(SMALL + index) for index in range(12)]
    for step in range(40):
        change_rows(blocks[0], 64, 3)
        change_rows(blocks[1], 64, 300)
        blocks[2 + step % 9] = noise(len(blocks[2 + step % 9]))
        save(store, blocks, kept=1)
        assert holds(path := newest(store), blocks)
        assert sum(file.stat().st_size for file in data_files(path)) < 2.5 * sum(map(len, blocks))
        assert max(len(chunk.layers) for chunk in read_index(path / "device")) <= 17


def test_checkpoints_of_weights_that_all_change_share_no_file(tmp_path):
    store, constant = Store(tmp_path), noise(64)
    for _ in range(2):
        save(store, [noise(), constant])
    assert {file.stat().st_nlink for file in data_files(newest(store))} == {1}


def spoil_the_end(path):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"spoilt", path.stat().st_size - 6)


@pytest.mark.parametrize("harm", [*HARM.values(), spoil_the_end], ids=[*HARM, "end"])
@pytest.mark.parametrize("name", ["000001-*", "000002-*", "index.json"])
def test_damage_is_not_carried_forward(tmp_path, name, harm):
    """The end of the first file is of no more use, and is covered by its checksum even so."""
    store, blocks = Store(tmp_path), [noise(), noise(), noise()]
    save(store, blocks)
    change_rows(blocks[0], 64, 10)
    change_rows(blocks[1], 64, 10)
    blocks[2] = noise()
    save(store, blocks)
    (file,) = (second := newest(store)).glob(f"device/{name}")
    harm(file)
    _, damaged = save(store, blocks)
    assert holds(newest(store), blocks) and list(damaged) == [second] and str(file) in damaged[second]
    assert save(store, blocks) == (0, {})


@variation
def test_a_kill_at_any_change_to_the_disk_leaves_a_whole_chain(tmp_path):
    old = [noise(), noise()]
    change_rows((new := [old[0].copy(), old[1]])[0], 64, 10)
    is_new = []
    for call in itertools.count():
        save(store := Store(tmp_path / str(call)), old)
        if not killed_at(call, lambda store=store: save(store, new, kept=1)):
            break
        is_new.append(holds(chosen := store.choose().checkpoint.path, new))
        assert is_new[-1] or holds(chosen, old)
        assert not save(store, new, kept=1)[1] and holds(newest(store), new)
    assert is_new == sorted(is_new) and set(is_new) == {False, True}


def test_a_file_system_without_hard_links_gets_whole_checkpoints(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    store, blocks = Store(tmp_path), [noise()]
    assert [save(store, blocks) for _ in range(2)] == [(SMALL, {})] * 2 and holds(newest(store), blocks)


def test_a_follower_takes_from_its_leader_only_what_is_proved_equal(tmp_path, monkeypatch):
    for module in ("chunk_writer", "replicas"):
        monkeypatch.setattr(f"mulligan.checkpoints.{module}.check", lambda *_: None)
    leader, follower, common = Store(tmp_path / "node-0"), Store(tmp_path / "node-1"), noise()
    pairing = replicas.Pairing({(7, SMALL), (7, SMALL + 1)})
    following = pairing._replace(await_leader=lambda: newest(leader))
    for _ in range(2):
        change_rows(common, 64, 10)
        theirs, ours = ([common, noise(SMALL + 1), noise(SMALL + 2)] for _ in range(2))
        save(leader, theirs, checksum=lambda _: 7, pairing=pairing)
        assert save(follower, ours, ours, checksum=lambda _: 7, pairing=following) == (2 * SMALL + 3, {})
        assert holds(newest(follower), ours, ours)
    shutil.rmtree(leader.path)
    assert holds(newest(follower), ours, ours)
    save(follower, ours, checksum=lambda _: 7, pairing=pairing._replace(await_leader=lambda: leader.path))
    assert holds(newest(follower), ours)


def test_nodes_follow_the_first_that_has_their_shard():
    def keys(seed, count, size=4 * MIB):
        return [(int(each), size) for each in np.random.default_rng(seed).integers(1 << 63, size=count)]

    small = keys(9, 5000, 512)
    nodes = [[*keys(node % 2, 1000), *keys(10 + node, 1000), *small] for node in range(5)]
    assert choose_leaders(list(map(replicas.sketch, nodes))) == {2: 0, 3: 1, 4: 0}


def test_a_job_goes_on_from_a_copy_of_its_last_checkpoint_after_damage_to_an_earlier_one():
    flags = "--checkpoint-every", "2", "--checkpoint-on", "USR1", "--checkpoint-notice", "1ms"
    with Cluster(*flags, gpus=1, environment={"STEPS": "6"}, unprivileged=True) as cluster:
        run = cluster.start("mostly_frozen", ranks=1, hold_after="step 4")
        run.await_lines("step 4")
        first, second = wait_for(lambda: run.events("checkpoint")[1:] and run.events("checkpoint"), "two")
        assert first["device_bytes"] > 24 * MIB and first["bytes"] > 0.99 * first["total_bytes"]
        assert 0.9 < second["device_bytes"] / (2 * 2000 * 64) < 1.5, second  # the head is small
        assert second["bytes"] < first["bytes"] / 10 and second["total_bytes"] > first["total_bytes"] * 0.9
        assert cluster.said().count("longer than a notice of 0.001 s") == 1

        for kind in ("device", "memory"):
            spoil_the_end(max(Path(second["path"], kind).iterdir(), key=os.path.getsize))
        last = Path(cluster.client.suspend()["path"])
        assert [each["path"] for each in run.events("checkpoint_damaged")] == [second["path"]]
        cluster.process.wait()
        subprocess.run(["cp", "-a", last, copy := cluster.folder / "copy"], check=True)
        for path in last.parent.glob("checkpoint-*"):
            shutil.rmtree(path)
        copy.rename(last)
        cluster.resume()
        result = run.wait()
        assert result.succeeded and len(result.named("resumed")) == 1, str(result)
    with Cluster(gpus=1, environment={"STEPS": "6"}) as cluster:
        assert result.lines == cluster.clean("mostly_frozen", ranks=1)
