"""What can be described and assembled, and what is named as missing."""

import copy
import gc
import math
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mulligan.checkpoints.export.assembly import RankTensors
from mulligan.errors import MulliganError
from mulligan.hooks import state_metadata
from tests.export.host import Host, Memory, assert_same, export


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[3].bias.requires_grad = False
    model.register_buffer("cache", torch.ones(3), persistent=False)
    return model


def train(model, *optimizers, steps=2):
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.step(lambda: model.zero_grad() or _loss(model))


def _loss(model):
    loss = model(torch.arange(12.0).view(3, 4).sin()).square().mean()
    loss.backward()
    return loss


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "NAdam", "Adafactor", "LBFGS"])
def test_a_plain_model_continues_identically(kind):
    model, again = network(), network()
    optimizer, other = (getattr(torch.optim, kind)(each.parameters(), lr=0.01) for each in (model, again))
    train(model, optimizer)
    exported = export({0: Host().save(optimizer)})
    assert exported.keys() == {"model", "optimizer", "notes"} and not exported["notes"]
    assert list(exported["model"]) == list(model.state_dict())
    assert exported["model"]["0.weight"] is exported["model"]["2.weight"]
    assert_same(exported["optimizer"], optimizer.state_dict())
    again.load_state_dict(exported["model"])
    other.load_state_dict(exported["optimizer"])
    train(model, optimizer)
    train(again, other)
    assert_same(again.state_dict(), model.state_dict())


def test_wrappers_and_slices_leave_the_names_alone():
    model = network()
    expected = model.state_dict()
    model[1] = checkpoint_wrapper(model[1])
    held = model[:2], torch.compile(nn.DataParallel(model), backend="eager")
    exported = export({0: Host().save(torch.optim.SGD(held[1].parameters()))})
    assert_same(exported["model"], expected)
    assert "models" not in exported and not exported["notes"]


def test_every_dtype_and_layout():
    model, base = nn.Linear(1, 1), torch.arange(48.0).view(2, 3, 2, 4)
    for dtype in "bfloat16", "float16", "float64", "complex64", "bool", "int8", "uint16", "float8_e4m3fn":
        model.register_buffer(f"as_{dtype}", base.to(getattr(torch, dtype))[1, :, :, 1::2].transpose(0, 2))
    model.register_buffer("channels_last", base.to(memory_format=torch.channels_last))
    model.register_buffer("expanded", base[1, 1, 1].expand(3, 4))
    model.register_buffer("scalar", base[1, 2, 1, 3] * math.nan)
    model.register_buffer("nothing", base[:, :0])
    assert_same(export({0: Host().save(torch.optim.SGD(model.parameters()))})["model"], model.state_dict())


def test_numbers_change_without_a_new_template():
    model, host = network(), Host()
    optimizer = torch.optim.SGD(model.parameters())
    sizes = set()
    for step, number in enumerate([0.1, 1 / 3, -0.0, math.inf, math.nan, 5e-324]):
        optimizer.param_groups[0].update(lr=number, seen=-step, name="all")
        model[1].running_mean = torch.full((4,), float(step))
        exported = export({0: host.save(optimizer)})
        assert_same(exported["optimizer"], optimizer.state_dict())
        assert_same(exported["model"], model.state_dict())
        sizes.add(len(host.catalog))
    assert len(sizes) == 1


def _view(tensor, change):
    tensor.data = change(tensor.data)


CHANGES = {
    "transposed in place": lambda model, _: _view(model[3].weight, torch.t),
    "reshaped in place": lambda model, _: _view(model[3].weight, lambda data: data.view(2, 8)),
    "another dtype": lambda model, _: _view(model[3].bias, lambda data: data.view(torch.int32)),
    "moved": lambda model, _: _view(model[3].weight, lambda data: data + 1),
    "untied": lambda model, _: setattr(model[2], "weight", nn.Parameter(torch.ones(4, 4))),
    "swapped modules": lambda model, _: model._modules.update({"0": model[3], "3": model[0]}),
    "new module": lambda model, _: model.append(nn.Linear(4, 4)),
    "now persistent": lambda model, _: model.register_buffer("cache", model.cache),
    "flag": lambda _, optimizer: optimizer.param_groups[0].update(maximize=True),
    "float to integer": lambda _, optimizer: optimizer.param_groups[0].update(lr=1),
    "tuple to list": lambda _, optimizer: optimizer.param_groups[0].update(betas=[0.5, 0.6]),
    "reordered": lambda _, optimizer: optimizer.param_groups[0]["params"].reverse(),
    "state dropped": lambda model, optimizer: optimizer.state.pop(model[0].bias),
    "nested state": lambda model, optimizer: optimizer.state[model[0].bias].update(step=[1.0, {"a": 2}]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_steady_steps_is_noticed(change, monkeypatch):
    model, host = network(), Host()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    host.save(optimizer)
    with monkeypatch.context() as patch:
        patch.delattr(state_metadata, "StateWalk")  # a steady step needs none
        train(model, optimizer)
        assert_same(export({0: host.save(optimizer)})["optimizer"], optimizer.state_dict())
    CHANGES[change](model, optimizer)
    for _ in range(2):
        exported = export({0: host.save(optimizer)})
        assert_same(exported["model"], model.state_dict())
        assert_same(exported["optimizer"], optimizer.state_dict())


def test_a_state_that_keeps_changing_does_not_fill_the_catalog(monkeypatch):
    monkeypatch.setattr(state_metadata, "_MOST_TEMPLATES", 4)
    model, host = network(), Host()
    optimizer = torch.optim.SGD(model.parameters())
    for size in range(126):
        model[1].running_mean = torch.ones(size)
        host.describer.describe(optimizer)
    assert host.catalog.count(b"running_mean") == 8
    with pytest.raises(MulliganError, match="changed too often"):
        host.save(optimizer)
    assert_same(export({0: host.save(optimizer)})["model"], model.state_dict())


def test_several_models_and_optimizers_and_a_loose_parameter():
    first, second, loose = network(), nn.Linear(4, 2), nn.Parameter(torch.ones(2))
    optimizers = torch.optim.Adam(first.parameters()), torch.optim.SGD([*second.parameters(), loose])
    train(first, *optimizers)
    exported = export({0: Host().save(*optimizers)})
    assert_same(exported["models"], [first.state_dict(), second.state_dict(), {"0": loose}])
    assert_same(exported["optimizers"], [each.state_dict() for each in optimizers])
    assert exported["model"] is exported["models"][0] and "no module" in exported["notes"][0]


def test_what_cannot_be_described_is_named():
    class Custom(nn.Linear):
        def get_extra_state(self):
            return 1

    model = Custom(4, 4)
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    model.register_buffer("nested", torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged))
    model.register_buffer("elsewhere", torch.ones(2, device="meta"))
    model.register_buffer("conjugate", torch.ones(2, dtype=torch.complex64).conj())
    model.register_state_dict_post_hook(lambda *_: None)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight].update(kept=[1, 2.0], exotic=[object()])
    exported = export({0: Host().save(optimizer)})
    assert list(exported["model"]) == ["weight", "bias"]
    assert exported["optimizer"]["state"] == {0: {"kept": [1, 2.0]}}
    for name in "sparse", "nested", "elsewhere", "conjugate", "_extra_state", "exotic", "Custom customises":
        assert name in " ".join(exported["notes"])


def test_an_error_does_not_reach_the_script():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model[0].bias]["loop"] = optimizer.state[model[0].bias]
    with pytest.raises(MulliganError, match="could not be described"):
        Host().save(optimizer)


def test_nothing_of_the_script_is_kept_alive():
    model, host = network(), Host()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    gc.collect()
    gc.disable()
    try:
        host.save(optimizer)
        references = [weakref.ref(each) for each in (model, optimizer, model[0].bias)]
        del model, optimizer
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_replicas_are_compared_and_buffers_come_from_the_lowest_rank():
    models = [network(), network()]
    models[1][1].running_mean = torch.ones(5)
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    hosts = Host(), Host()
    ranks = {rank: hosts[rank].save(optimizers[rank]) for rank in (1, 0)}
    assert_same(export(ranks)["model"], models[0].state_dict())
    models[1][3].weight.data[2, 2] += 1e-6
    optimizers[1].param_groups[0]["lr"] = 0.5
    exported = export(ranks | {1: hosts[1].save(optimizers[1])})
    assert exported.keys() == {"ranks", "notes"} and "3.weight differs" in exported["notes"][0]
    for rank in 0, 1:
        expected = {"model": models[rank].state_dict(), "optimizer": optimizers[rank].state_dict()}
        assert_same(exported["ranks"][rank], expected)


@pytest.mark.parametrize("stages", [[["0", "1"], ["2", "3"]], [["0"], ["1"], ["2"], ["3"]]])
def test_pipeline_stages_make_one_model(stages):
    whole = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    stages = [nn.ModuleDict({name: copy.deepcopy(whole[int(name)]) for name in names}) for names in stages]
    optimizers = [torch.optim.SGD(nn.ModuleList(stages[rank::2]).parameters()) for rank in (0, 1)]
    exported = export({rank: Host().save(optimizers[rank]) for rank in (0, 1)})
    assert_same(exported["model"], whole.state_dict())
    assert_same(exported["ranks"], {rank: {"optimizer": optimizers[rank].state_dict()} for rank in (0, 1)})


def test_memory_that_the_checkpoint_lacks_is_a_refusal():
    model = network()
    saved = Host().save(torch.optim.SGD(model.parameters()))
    with pytest.raises(MulliganError, match="no memory"):
        export({0: RankTensors(saved.description, Memory().read)})


def test_the_agent_need_not_import_torch():
    code = "import sys, mulligan.checkpoints.export.description; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
