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
from mulligan.errors import Damaged, MulliganError
from mulligan.host.memory import MIB
from mulligan.host.progress import Progress
from mulligan.protocol.points import Block
from mulligan.protocol.pool import NO_FILE, Pool
from tests.checkpoints.test_storage import HARM, killed_at
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation

SMALL = 1 << 16
random = np.random.default_rng(0)


def stored(*sizes):
    """With padding and parity."""
    return sum(17 * -(-size // 16) for size in sizes)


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
        draft.repair_earlier()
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


def largest_stripes(folder):
    return sorted(folder.glob("*.bin"), key=lambda path: (-path.stat().st_size, path))


def change_rows(block, width, count):
    rows = block[: len(block) // width * width].reshape(-1, width)
    rows[random.permutation(len(rows))[:count]] = noise(count * width).reshape(-1, width)
    return count * width


@pytest.mark.parametrize(("width", "count"), [(64, 600), (200, 50), (512, 3), (512, 5000), (4096, 900)])
def test_scattered_rows_cost_little_more_than_their_bytes_and_replicas_nothing(tmp_path, width, count):
    store, blocks = Store(tmp_path), [noise(4 * MIB), noise(MIB + 3), noise(5), np.zeros(MIB, np.uint8)]
    assert save(store, blocks, blocks) == (stored(4 * MIB, MIB + 3, 5), {})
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


def chain(store):
    """Two checkpoints that share a file, whose end is of no more use to the second."""
    first = [noise(), noise(), noise()]
    save(store, first)
    second = [first[0].copy(), first[1].copy(), noise()]
    change_rows(second[0], 64, 10)
    change_rows(second[1], 64, 10)
    save(store, second)
    return first, second


each_harm = pytest.mark.parametrize("harm", [*HARM.values(), spoil_the_end], ids=[*HARM, "end"])


@each_harm
@pytest.mark.parametrize("name", ["000001-*.00.bin", "000001-*.15.bin", "000001-*.parity.bin"])
def test_damage_to_a_shared_file_costs_no_checkpoint(tmp_path, name, harm, capfd):
    states = chain(store := Store(tmp_path))
    (file,) = newest(store).glob(f"device/{name}")
    assert file.stat().st_nlink == 2
    harm(file)
    choice = store.choose()
    assert choice.checkpoint.path == newest(store) and not choice.passed_over
    assert str(file) in (said := capfd.readouterr().err) and "rebuilt from parity" in said
    assert subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=newest(store)).returncode == 0
    assert all(map(holds, store.checkpoints(), states))


def test_what_cannot_be_rebuilt_is_named_and_left_as_it_is(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "no room")

    first, second = chain(store := Store(tmp_path))
    one, other, *_ = sorted((path := newest(store)).glob("device/000002-*"))
    files, intact = sorted(path.rglob("*")), other.read_bytes()
    spoil_the_end(one)
    with monkeypatch.context() as patch, pytest.raises(Damaged, match=rf"{one.name}.*\(no room\)"):
        patch.setattr(os, "fsync", refuse)
        open_verified(path)
    spoil_the_end(other)
    choice = store.choose()
    assert str(one) in choice.passed_over[path] and str(other) in choice.passed_over[path]
    assert holds(choice.checkpoint.path, first) and sorted(path.rglob("*")) == files
    other.write_bytes(intact)
    assert holds(path, second)


@each_harm
@pytest.mark.parametrize(
    "name", ["000001-*.03.bin", "000001-*.0[34].bin", "000002-*.0[34].bin", "index.json"]
)
def test_damage_is_not_carried_forward(tmp_path, name, harm):
    _, blocks = chain(store := Store(tmp_path))
    files = list((second := newest(store)).glob(f"device/{name}"))
    for file in files:
        harm(file)
    _, damaged = save(store, blocks)
    assert not any(
        file.exists() and file.samefile(new) for file in files for new in data_files(newest(store))
    )
    if name == "000001-*.03.bin":
        assert not damaged and holds(second, blocks)
    else:
        assert list(damaged) == [second] and any(str(file) in damaged[second] for file in files)
    assert save(store, blocks) == (0, {}) and holds(newest(store), blocks)


def test_two_checkpoints_in_a_row_share_no_file_that_has_no_parity(tmp_path):
    store, data = Store(tmp_path), noise(MIB).tobytes()

    def save_file():
        with store.writing() as folder:
            (folder / "build.zip").write_bytes(data)
            (draft := Draft(folder, Progress())).link_unchanged(list(store.with_processes()))
            write_manifest(folder, Manifest("job", 0, 0.0, "test", {}, (), {}, {}, ()), draft.sums)
            return (open_verified(store.commit(folder)).path / "build.zip").stat().st_ino

    first, second, *later = (save_file() for _ in range(4))
    assert first != second and later == [first, second]
    store.remove(store.checkpoints()[2:3])
    assert save_file() != second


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


@pytest.mark.parametrize("links", [0, 5])
def test_a_file_system_without_hard_links_gets_whole_checkpoints(tmp_path, monkeypatch, links):
    def link(*paths, calls=itertools.count(), real=os.link):  # noqa: B008
        if next(calls) >= links:
            raise OSError(errno.EMLINK, "no links")
        real(*paths)

    monkeypatch.setattr(os, "link", link)
    store, blocks = Store(tmp_path), [noise()]
    assert [save(store, blocks) for _ in range(2)] == [(stored(SMALL), {})] * 2
    assert holds(newest(store), blocks) and {file.stat().st_nlink for file in data_files(newest(store))} == {
        1
    }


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
        written = save(follower, ours, ours, checksum=lambda _: 7, pairing=following)
        assert written == (stored(SMALL + 1, SMALL + 2), {})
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


def test_a_job_goes_on_from_a_damaged_copy_of_its_last_checkpoint_after_damage_to_an_earlier_one():
    flags = "--checkpoint-every", "2", "--checkpoint-on", "USR1", "--checkpoint-notice", "1ms"
    with Cluster(*flags, gpus=1, environment={"STEPS": "6"}, unprivileged=True) as cluster:
        run = cluster.start("mostly_frozen", ranks=1, hold_after="step 4")
        run.await_lines("step 4")
        first, second = wait_for(lambda: run.events("checkpoint")[1:] and run.events("checkpoint"), "two")
        assert first["device_bytes"] > 24 * MIB and first["new_bytes"] > 0.99 * first["bytes"]
        assert 0.9 < second["device_bytes"] / (2 * 2000 * 64) < 1.5, second  # the head is small
        assert second["new_bytes"] < first["new_bytes"] / 10 and second["bytes"] > first["bytes"] * 0.9
        assert cluster.said().count("longer than a notice of 0.001 s") == 1

        for kind in ("device", "memory"):
            for file in largest_stripes(Path(second["path"], kind))[:2]:
                spoil_the_end(file)
        last = Path((taken := cluster.client.suspend())["path"])
        sizes = open_verified(last).manifest.files
        assert taken["bytes"] == run.events("checkpoint")[-1]["bytes"] == sum(sizes.values())
        assert [each["path"] for each in run.events("checkpoint_damaged")] == [second["path"]]
        cluster.process.wait()
        subprocess.run(["cp", "-a", last, copy := cluster.folder / "copy"], check=True)
        for path in last.parent.glob("checkpoint-*"):
            shutil.rmtree(path)
        copy.rename(last)
        for kind in ("device", "memory"):
            os.truncate(largest_stripes(last / kind)[0], 0)
        cluster.resume()
        result = run.wait()
        assert result.succeeded and len(result.named("resumed")) == 1, str(result)
    with Cluster(gpus=1, environment={"STEPS": "6"}) as cluster:
        assert result.lines == cluster.clean("mostly_frozen", ranks=1)
