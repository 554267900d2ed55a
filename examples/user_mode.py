"""A job for `mulligan run --mode user`. The lines that are there for Mulligan's sake say so.

    mulligan run --mode user -- torchrun --nproc-per-node 2 user_mode.py                 Gloo, or real GPUs
    mulligan run --mode user --sim-gpus 2 -- torchrun --nproc-per-node 2 user_mode.py    simulated GPUs
    torchrun --nproc-per-node 2 user_mode.py                                             unprotected

Choose this mode for a job on CPUs, or for one that the proxy cannot carry. Any other job needs no change at
all: see gpt.py. Each rank prints every step's loss, then a digest of its weights and buffers.
"""

import hashlib
import os

import torch
import torch.distributed as dist
from torch import nn

from mulligan import user

STEPS = 20


def say(line: str) -> None:
    """One write per line, so that ranks do not interleave."""
    os.write(1, f"{line}\n".encode())


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(0)
    layers = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    torch.manual_seed(1 + rank)
    data = torch.Generator().manual_seed(1 + rank)

    # For Mulligan: what changes the weights is a function, which `steps` calls after the loop's body.
    def update() -> None:
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    # For Mulligan: what to save, and a loop that begins where the checkpoint was taken.
    with user.register(replicated=[model, optimizer, scheduler], private=[data]) as training:
        for step in training.steps(STEPS, update):
            inputs = torch.randn(32, 16, generator=data).to(device)
            loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
            loss.backward()
            say(f"step {step} rank {rank} loss {loss.item()!r}")

    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    say(f"digest rank {rank} {hashlib.sha256(weights).hexdigest()[:32]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
