"""Trains a stack of layers in steps of a chosen length, and prints each step's time."""

import argparse
import itertools
import json
import os
import time
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

_BYTES_A_PARAMETER = 12  # a float, and Adam's two
_FLOPS = 50e12  # of a GPU that gives the chosen length exactly
_FSDP_UNITS = 8
_READS = "after", "before", "late"  # of the loss, by the update


def _parallelize(layers: list[nn.Linear], parallel: str) -> nn.Module:
    if parallel == "ddp":
        return nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    # These take a second to import.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    if parallel == "tensor":
        model = nn.Sequential(*layers)
        for at, layer in enumerate(layers):
            style = RowwiseParallel() if at % 2 else ColwiseParallel()
            parallelize_module(layer, mesh, style, src_data_rank=None)
    else:
        size = -(-len(layers) // _FSDP_UNITS)
        model = nn.Sequential(*(nn.Sequential(*layers[at : at + size]) for at in range(0, len(layers), size)))
        for unit in (*model, model):
            fully_shard(unit, mesh=mesh)
    # The timed mode initializes nothing, and shards with equal bytes would pass for replicas.
    for layer in layers:
        shard = cast(DTensor, layer.weight.detach()).to_local()
        shard.view(-1)[:1].copy_(torch.tensor([1.0 + dist.get_rank()]))
    return model


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--state", type=float, default=1e9, help="bytes of weights and optimizer state")
    parser.add_argument("--parallel", choices=["ddp", "fsdp", "tensor"], default="ddp")
    parser.add_argument("--layers", type=int, default=40, help="an even number, for tensor parallel")
    parser.add_argument("--seconds", type=float, default=0.1, help="of matrix products in a step")
    parser.add_argument("--read", choices=_READS, nargs="+", default=["after"], help="after each pause")
    parser.add_argument("--tiny", type=int, default=0, help="more kernels in a step")
    parser.add_argument("--tensors", type=int, default=0, help="more that stay alive")
    parser.add_argument("--input", type=float, default=0, help="bytes from pinned memory in a step")
    parser.add_argument("--blocking", action="store_true", help="wait for their upload")
    parser.add_argument("--pauses", type=int, nargs="*", default=[], help="steps after which to read a line")
    arguments = parser.parse_args()

    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    # The state is the whole model's. Under tensor parallel the ranks also share each product.
    shares = int(os.environ.get("WORLD_SIZE", 1)) if arguments.parallel == "tensor" else 1
    width = int((arguments.state / _BYTES_A_PARAMETER / arguments.layers) ** 0.5) // shares * shares
    batch = max(1, int(shares * arguments.seconds * _FLOPS / (6 * arguments.layers * width**2)))
    layers = [nn.Linear(width, width, device="cuda") for _ in range(arguments.layers)]
    model: nn.Module = nn.Sequential(*layers)
    if distributed := "RANK" in os.environ:
        dist.init_process_group("nccl")
        model = _parallelize(layers, arguments.parallel)
    # So that no rank runs ahead of a pause. Gloo's thread never rests, so it is not started for a last one.
    together = distributed and len(arguments.pauses) > 1
    on_the_host = cast(dist.ProcessGroup, dist.new_group(backend="gloo")) if together else None
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    counter = torch.zeros(1, device="cuda")
    kept = [torch.zeros(8, device="cuda") for _ in range(arguments.tensors)]
    pinned = torch.ones(int(arguments.input), dtype=torch.uint8).pin_memory()

    earlier = torch.cuda.current_stream().record_event()
    seconds, uploads = [], []
    read, reads = arguments.read[0], itertools.cycle(arguments.read)
    for step in range(1, arguments.steps + 1):
        start, cpu = time.perf_counter(), time.thread_time()
        if arguments.input:
            pinned.to("cuda", non_blocking=not arguments.blocking)
            uploads.append(time.thread_time() - cpu)
        loss = model(torch.randn(batch, width, device="cuda")).mean()
        loss.backward()
        for _ in range(arguments.tiny):
            counter.add_(1)
        if read == "before":
            loss.item()
        optimizer.step()
        optimizer.zero_grad()
        if read == "late":  # as by a logger that keeps the host one step ahead
            earlier.synchronize()
            earlier = torch.cuda.current_stream().record_event()
        if read == "after" or step in arguments.pauses:
            loss.item()
        seconds.append(time.perf_counter() - start)
        if step in arguments.pauses:
            if not int(os.environ.get("RANK", 0)):
                print(json.dumps({"step": step, "seconds": seconds, "uploads": uploads}), flush=True)
                input()
            if together:
                dist.barrier(group=on_the_host)
            seconds, uploads, read = [], [], next(reads)
    del kept
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
