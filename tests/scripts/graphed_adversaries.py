"""As in a GAN, another optimizer steps between a graphed forward pass and its backward pass."""

import torch
import torch.distributed as dist
import training as t
from torch import nn

t.start()
layers = nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 16)
maker = torch.cuda.make_graphed_callables(nn.Sequential(*layers).to(t.DEVICE), (t.batch()[0],), 1)
judge = nn.Linear(16, 1).to(t.DEVICE)
optimizers = {model: torch.optim.SGD(model.parameters(), 0.1) for model in (maker, judge)}


def update(model, loss):
    optimizers[model].zero_grad()
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizers[model].step()


for step in range(t.STEPS):
    real = t.batch()[0]
    made = maker(real)
    update(judge, judge(made.detach()).mean() - judge(real).mean())
    update(maker, loss := (made - real).square().mean() + judge(made).mean())
    t.report(step, loss)
t.finish(maker, judge)
