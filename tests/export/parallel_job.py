"""Trains in several parallel styles on four CPU ranks. Each saves its description, memory and whole state."""

import os
import sys
import traceback
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it, and once is enough
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

from mulligan.checkpoints.export import Format, dcp_folder
from mulligan.checkpoints.export.assembly import assemble
from mulligan.checkpoints.export.output import save
from tests.export.host import Host

RANKS = 4


def network():
    """Its sizes leave shards short and empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 10), nn.Tanh(), nn.Linear(10, 3))


def train(model, optimizer):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.arange(20.0).view(4, 5).sin()).square().mean().backward()
        optimizer.step()


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def with_dtensors(model, leave_gathered=False):
    optimizer = torch.optim.AdamW(model.parameters())
    host = Host()
    optimizer.register_step_post_hook(lambda *_: host.describer.describe(optimizer))
    train(model, optimizer)
    state = {"model": dict(model.state_dict()), "optimizer": optimizer.state_dict()}
    expected = tree_map_only(DTensor, DTensor.full_tensor, state)
    if leave_gathered:
        model.unshard()
    return host.save(optimizer), expected


def first_fsdp(use_orig_params):
    plain = network()
    plain_optimizer = torch.optim.AdamW(plain.parameters())
    train(plain, plain_optimizer)  # on the same batch, whose mean over four ranks is exact
    model = FullyShardedDataParallel(
        network(),
        device_id=torch.device("cpu"),
        auto_wrap_policy=ModuleWrapPolicy([nn.Linear]) if use_orig_params else None,
        use_orig_params=use_orig_params,
    )
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    return Host().save(optimizer), {"model": plain.state_dict(), "optimizer": plain_optimizer.state_dict()}


def zero():
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    train(model, optimizer)
    saved = Host().save(optimizer)
    optimizer.consolidate_state_dict()
    state = optimizer.state_dict() if dist.get_rank() == 0 else None
    return saved, {"model": model.module.state_dict(), "optimizer": state}


def reloaded(saved, model, folder):
    """What a model that is split in another way loads from the export."""
    ranks = [None] * RANKS
    dist.all_gather_object(ranks, saved)
    if dist.get_rank() == 0:
        save(assemble(dict(enumerate(ranks)), by_name=True), folder / "exported", Format.DCP)
    dist.barrier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder / "exported")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return Host().save(optimizer)


def styles(folder):
    line, mesh = init_device_mesh("cpu", (RANKS,)), grid()
    halved = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    trained = {
        "fsdp": with_dtensors(fully_shard(network(), mesh=line)),
        "fsdp left gathered": with_dtensors(fully_shard(network(), mesh=line, mp_policy=halved), True),
        "hsdp": with_dtensors(fully_shard(network(), mesh=mesh)),
        "tensor parallel": with_dtensors(split(network(), mesh["inner"])),
        "fsdp and tensor parallel": with_dtensors(
            fully_shard(split(network(), mesh["inner"]), mesh=mesh["outer"])
        ),
        "first fsdp": first_fsdp(False),
        "first fsdp with original parameters": first_fsdp(True),
        "zero": zero(),
    }
    dcp_folder._CHUNK_BYTES = 64
    for source, target, model in (
        (
            "first fsdp",
            "fsdp and tensor parallel",
            fully_shard(split(network(), mesh["inner"]), mesh=mesh["outer"]),
        ),
        ("fsdp", "hsdp", fully_shard(network(), mesh=mesh)),
    ):
        saved, expected = trained[source]
        trained[f"{source} loaded as {target}"] = reloaded(saved, model, folder), expected
    return trained


def run_rank(folder, rank):
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
        torch.save(styles(folder), folder / f"{rank}.pt")
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    pids = [os.fork() or run_rank(Path(sys.argv[1]), rank) for rank in range(RANKS)]
    sys.exit(max(os.waitpid(pid, 0)[1] != 0 for pid in pids))
