"""State on its way to the disk and back. `format_1` is as that format was written, and never changes."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

from mulligan.errors import MulliganError
from mulligan.user.agent import user_store
from mulligan.user.agent.planner import RankState
from mulligan.user.trainer import checksums, files, packing
from mulligan.user.trainer.device import Device
from mulligan.user.trainer.loop import fault_behind
from mulligan.user.trainer.state import State

FIXTURE = Path(__file__).with_name("format_1")
CPU = Device(None)


def checksum(state):
    return checksums.of_state(packing.pack(state, ()), CPU.fetch)


def write(store, step, state):
    """Of two replicas."""
    folder, replicated, private = store.begin(), state.replicated(), state.private()
    total = checksums.of_state(replicated, CPU.fetch)
    saved = [
        files.write(folder / f"replicated.{rank}", replicated, total, CPU, lambda: None) for rank in (0, 1)
    ]
    own = RankState(total, b"".join(packing.encode(private, CPU.fetch(private.blocks))))
    return store.finish(folder, step, {0: own, 1: own}, saved, {})[0]


@pytest.fixture
def store(tmp_path):
    """With checkpoints of steps 1 and 2."""
    store = user_store.UserStore(tmp_path, "ab")
    for step in (1, 2):
        store.newest = write(store, step, State([nn.Linear(2, 2)], []))
    return store


@pytest.fixture
def generators():
    states = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(states[0])
    numpy.random.set_state(states[1])


def test_format_1_still_loads(generators):
    model, data = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.Generator()
    choice = user_store.UserStore(FIXTURE, "f1").choose()
    replicated, private = map(files.read, choice.files[1])
    assert checksums.of_state(replicated, CPU.fetch) == choice.manifest.checksums[1]
    State([model], [data]).restore(replicated, private)
    assert (choice.manifest.step, choice.borrowers) == (7, [1])
    assert (model[0].weight.tolist(), model[1].running_mean.tolist()) == ([[1, 2], [3, 4]], [5, 6])
    assert (data.initial_seed(), torch.initial_seed()) == (8, 9)
    assert (random.random(), numpy.random.rand()) == (
        random.Random(10).random(),
        numpy.random.RandomState(11).rand(),
    )


def test_a_later_format_is_refused(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    (manifest,) = tmp_path.glob("*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": user_store.FORMAT + 1}))
    with pytest.raises(MulliganError, match="upgrade"):
        user_store.UserStore(tmp_path, "f1").choose()


def flip(path):
    data = bytearray(path.read_bytes())
    data[data.index(b'"step": 2') + 8 if path.name == user_store.MANIFEST else -1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize(
    ("names", "step"), [("replicated.1", 2), ("replicated.*", 1), ("private.1", 1), ("manifest.json", 1)]
)
def test_a_damaged_file_is_never_chosen(store, damage, names, step):
    for path in list(store.newest.glob(names)):
        damage(path)
    choice = store.choose()
    assert (choice.manifest.step, choice.borrowers) == (step, [1] if step == 2 else [])
    assert list(store.damaged) == ([] if step == 2 else [store.newest])


def test_damage_after_the_choice_is_seen_by_the_rank(store):
    file = store.choose().files[0][0]
    flip(file.path)
    with pytest.raises(MulliganError, match="does not match"):
        files.read(file)


def test_unfinished_checkpoints_and_other_jobs_do_not_count(store, tmp_path):
    other = write(user_store.UserStore(tmp_path, "cd"), 3, State([], []))
    store.begin()
    assert store.choose().path == store.newest
    store.expire(1)
    assert set(tmp_path.iterdir()) == {store.newest, other}


def test_state_that_changed_since_its_checksum_is_not_saved(tmp_path):
    weights = torch.ones(3)
    packed, total = packing.pack(weights, ()), checksum(weights)
    weights[1] = 2
    with pytest.raises(MulliganError, match="changed outside the update"):
        files.write(tmp_path / "file", packed, total, CPU, lambda: None)


def test_tensors_come_back_with_their_type_layout_and_ties(tmp_path):
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    state = [torch.tensor([True]), torch.randn(2**20 + 3), image, image, torch.empty(0, 2), torch.tensor(1)]
    state += [
        torch.randn(4, 6).bfloat16()[:, ::2],
        torch.ones(1).expand(3),
        torch.randn(2, dtype=torch.cfloat),
    ]
    file = files.write(tmp_path / "file", packing.pack(state, ()), checksum(state), CPU, lambda: None)
    loaded = packing.unpack(files.read(file), (), None)
    assert all(
        new.dtype == old.dtype and torch.equal(new, old) for new, old in zip(loaded, state, strict=True)
    )
    assert loaded[2] is loaded[3] and loaded[2].stride() == image.stride()


@pytest.mark.parametrize("size", [2000, 2**19 + 100])
def test_checksums_see_changes_that_cancel_in_a_plain_sum(size):
    words = torch.arange(size)
    seen = {checksum(words)}
    for places in ([0, 1], [0, 512], [3, size - 1]):
        swapped, signs = words.clone(), words.clone()
        swapped[places] = words[places[::-1]]
        signs[places] ^= -(2**63)
        seen |= {checksum(swapped), checksum(signs)}
    assert len(seen) == 7


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (RuntimeError("[../gloo/transport/tcp/pair.cc:547] Connection closed by peer"), "nccl"),
        (RuntimeError("CUDA error: unspecified launch failure"), "sticky"),
        (RuntimeError("CUDA error: device-side assert triggered"), None),
        (RuntimeError("CUDA error: out of memory"), None),
        (ValueError("NCCL"), None),
    ],
)
def test_which_errors_look_like_faults(error, fault):
    assert fault_behind(error) == fault
