"""Trains beside other processes that use its GPU and inherit its variables.

Each epoch has a new loader worker, and the first is on the GPU before its rank. An evaluator has an optimizer
of its own, takes more steps than the rank, and mostly idles. To save importing PyTorch again, they are not
spawned, but forked before the rank uses CUDA.
"""

import multiprocessing
import sys

import torch
import training as t

EPOCH = 3


class OnGpu(torch.utils.data.Dataset):
    def __len__(self):
        return EPOCH

    def __getitem__(self, index):
        return (torch.full((t.BATCH, t.FEATURES), index / 10, device=t.DEVICE) * 2).tolist()


def load(pipe):
    loader = torch.utils.data.DataLoader(OnGpu(), None, num_workers=1)
    while pipe.recv():
        for batch in loader:
            pipe.send(batch)
            pipe.recv()


def evaluate(pipe):
    torch.cuda.set_device(t.DEVICE)
    torch.manual_seed(1)
    probe = torch.nn.Linear(4, 1).to(t.DEVICE)
    optimizer = torch.optim.SGD(probe.parameters(), lr=0.01)
    while steps := pipe.recv():
        for _ in range(steps):
            loss = probe(torch.ones(4, device=t.DEVICE)).square().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        pipe.send(loss.item())


def start(work):
    ours, theirs = multiprocessing.Pipe()
    (child := multiprocessing.get_context("fork").Process(target=work, args=(theirs,))).start()
    return ours, child


def batches():
    while True:
        loader.send("a new epoch")
        for _ in range(EPOCH):
            batch = loader.recv()
            yield batch
            loader.send("the next")


helpers = [start(load), start(evaluate)]
(loader, _), (evaluator, _) = helpers
for step, batch in zip(range(2 * EPOCH), batches(), strict=False):
    if step == 0:
        t.start()
        model = t.parallel(t.network())
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if step in (1, 5):
        evaluator.send(7)
        t.say("evaluated", evaluator.recv())
    loss = model(torch.tensor(batch).to(t.DEVICE) + t.RANK).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if t.RANK == 0:
        torch.save(getattr(model, "module", model).state_dict(), f"own-{step + 1}.pt")
    t.report(step, loss)
loader.send("the next")
for pipe, child in helpers:
    pipe.send(0)
    child.join()
    if child.exitcode:
        sys.exit("a helper has failed")
t.finish(model, optimizer)
