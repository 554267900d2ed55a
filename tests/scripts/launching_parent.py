"""The parent uses the GPU, and then starts the ranks. With `itself`, it is rank 0, as under Lightning."""

import os
import sys

import torch


def train(rank):
    import training as t

    t.RANK, t.RANKS, t.DEVICE = rank, 2, torch.device("cuda", rank)
    t.start(init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    model = t.parallel(t.network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(t.STEPS):
        t.report(step, rank, t.update(model, optimizer))
    t.finish(model, optimizer)


if __name__ == "__main__":
    torch.ones(1, device="cuda").item()
    if "itself" in sys.argv:
        (other := torch.multiprocessing.get_context("spawn").Process(target=train, args=(1,))).start()
        train(0)
        other.join()
    else:
        torch.multiprocessing.spawn(train, nprocs=2)
