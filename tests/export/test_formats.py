"""Each format loads with PyTorch or safetensors alone, is written a tensor at a time, and harms no file."""

import errno
import os
import resource
import signal
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from typer.testing import CliRunner

from mulligan.checkpoints.export import Format, dcp_folder
from mulligan.checkpoints.export.assembly import assemble
from mulligan.checkpoints.export.output import SUFFIXES, save
from mulligan.checkpoints.export.tensors import LazyTensor
from mulligan.checkpoints.manifest import FORMAT
from mulligan.cli.app import app
from mulligan.cli.saved_job import SavedJob, _exiting_on_signals
from mulligan.errors import MulliganError
from tests.checkpoints.formats import OWN_WEIGHTS, fixture
from tests.export.host import Host, assert_same, export
from tests.export.test_one_process import network, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def write(ranks, path, kind):
    return save({"step": 2, **assemble(ranks, kind == Format.DCP)}, path, kind)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_safetensors_has_tied_weights_under_each_name_and_the_rest_beside_it(tmp_path):
    model, again = network(), network()
    for dtype in torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.complex64:
        for each, values in (model, torch.arange(3)), (again, torch.zeros(3)):
            each.register_buffer(f"as_{str(dtype)[6:]}", values.to(dtype))
            each.register_buffer("empty", torch.ones(0, 2))
    train(model, optimizer := torch.optim.AdamW(model.parameters()))
    [note] = write({0: Host().save(optimizer)}, tmp_path / "w.safetensors", Format.SAFETENSORS)
    again.load_state_dict(safetensors.torch.load_file(tmp_path / "w.safetensors"))
    assert_same(again.state_dict(), model.state_dict())
    rest = torch.load(tmp_path / "w.safetensors.pt", mmap=True)
    assert_same(rest, {"step": 2, "optimizer": optimizer.state_dict(), "notes": []})
    assert "w.safetensors.pt" in note


@pytest.mark.parametrize("models", [1, 2])
def test_a_distributed_checkpoint_fills_what_get_state_dict_gives(tmp_path, monkeypatch, models):
    monkeypatch.setattr(dcp_folder, "_CHUNK_BYTES", 48)
    monkeypatch.setattr(dcp_folder, "_FILE_BYTES", 200)

    def build():
        parts = [network() for _ in range(models)]
        parameters = [each for part in parts for each in part.parameters()]
        optimizers = [torch.optim.Adam(parameters[:3]), torch.optim.SGD(parameters[3:], momentum=0.9)]
        return parts, optimizers

    parts, optimizers = build()
    train(nn.Sequential(*parts), *optimizers)
    optimizers[0].param_groups[0].update(lr=0.5, betas=(0.1, 0.2))
    for _ in range(2):  # the second replaces the first
        write({0: Host().save(*optimizers)}, tmp_path / "out", Format.DCP)
    expected, loaded = (
        dict(
            zip(
                ("model", "optimizer"),
                get_state_dict(p[0] if models == 1 else nn.ModuleList(p), o),
                strict=True,
            )
        )
        for p, o in ((parts, optimizers), build())
    )
    dcp.load(loaded, checkpoint_id=tmp_path / "out")
    assert_same(loaded, expected)
    assert os.listdir(tmp_path) == ["out"] and len(os.listdir(tmp_path / "out")) > 3


def test_the_optimizers_of_a_pipeline_make_one_by_name():
    whole = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    stages = [nn.ModuleDict({name: layer}) for name, layer in whole.named_children()]
    optimizers = [torch.optim.Adam(stage.parameters()) for stage in stages]
    train(whole, *optimizers)
    state = get_state_dict(whole, optimizers)[1]["state"]
    del whole
    saved = export({rank: Host().save(optimizers[rank]) for rank in (0, 1)}, by_name=True)
    assert_same(saved["optimizer"]["state"], state)
    assert [group["params"] for group in saved["optimizer"]["param_groups"]] == [list(state)]


@pytest.mark.parametrize("kind", Format)
def test_few_tensors_are_in_memory_at_once(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(dcp_folder, "_FILE_BYTES", 128)
    read, alive = [], []

    def read_bytes():
        data = torch.zeros(64, dtype=torch.uint8)
        read.append(weakref.ref(data.untyped_storage()))
        alive.append(sum(each() is not None for each in read))
        return data

    model = {str(number): LazyTensor(torch.float32, (16,), read_bytes) for number in range(20)}
    save({"step": 1, "model": model}, tmp_path / "out", kind)
    assert len(alive) == 20 and max(alive) <= 4


@pytest.mark.parametrize("kind", Format)
def test_a_failed_export_leaves_the_last_one_and_nothing_else(tmp_path, kind):
    def interrupt():
        signal.raise_signal(signal.SIGTERM)

    def contents(step, last):
        return {"step": step, "model": {"a": LazyTensor.of(torch.full((9,), step))}, "optimizer": {"b": last}}

    save(contents(1, 0), tmp_path / "out", kind)
    before = files_in(tmp_path)
    with pytest.raises(SystemExit), _exiting_on_signals():
        save(contents(2, LazyTensor(torch.float32, (1,), interrupt)), tmp_path / "out", kind)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(MulliganError, match=f"cannot write .*out: {os.strerror(errno.EFBIG)}"):
            save(contents(2, LazyTensor.of(torch.ones(50_000))), tmp_path / "out", kind)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("kind", Format)
def test_a_folder_of_other_files_is_not_replaced(tmp_path, kind):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(MulliganError, match="--output"):
        save({"step": 1, "model": {}}, tmp_path, kind)
    assert files_in(tmp_path) == {tmp_path / "thesis.tex": b"mine"}


@pytest.mark.parametrize(("kind", "suffix"), SUFFIXES.items())
def test_what_has_the_default_name_is_kept_and_only_a_named_file_is_replaced(
    tmp_path, monkeypatch, capfd, kind, suffix
):
    monkeypatch.chdir(tmp_path)
    path, job = tmp_path / f"step-4{suffix}", SavedJob(None, fixture(FORMAT))
    save({"step": 4, "model": {"mine": LazyTensor.of(torch.ones(3))}}, path, kind)
    mine = files_in(tmp_path)
    for output in (None, None, path):
        job.export(None, output, kind)
    now = files_in(tmp_path)
    assert {each: now[Path(str(each).replace("step-4.", "step-4.1."))] for each in mine} == mine
    assert len(now) == 3 * len(mine) and f"is now step-4.2{suffix}." in capfd.readouterr().err


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_the_command_exports_each_release_in_each_format(tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    command = ["export", "--checkpoint-dir", str(fixture(number))]
    for flags in [], ["--format", "SafeTensors"], ["--format=DCP"]:
        assert CliRunner().invoke(app, command + flags, catch_exceptions=False).exit_code == 0
    assert "'torch', 'safetensors', 'dcp'" in CliRunner().invoke(app, [*command, "--format", "onnx"]).output
    own = dict(torch.load(fixture(number) / OWN_WEIGHTS, map_location="cpu")["model"])
    loaded = {"model": {name: torch.zeros_like(tensor) for name, tensor in own.items()}, "notes": None}
    dcp.load(loaded, checkpoint_id="step-4.dcp")
    models = (
        torch.load("step-4.pt")["model"],
        safetensors.torch.load_file("step-4.safetensors"),
        loaded["model"],
    )
    assert_same(models, (own, own, own))
    assert "data loader's position" in loaded["notes"][-1]
