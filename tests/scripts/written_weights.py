"""Between updates it writes or frees weights, in the way that the argument names."""

import copy
import sys

import torch
import torch.distributed as dist
import training as t


@torch.no_grad()
def lookahead(step):
    if step % 3 == 2:
        for slow, fast in zip(slow_weights, model.parameters(), strict=True):
            fast.copy_(slow.lerp_(fast, 0.5))


def clipped(step):
    for parameter in model.parameters():
        parameter.data.clamp_(-0.2, 0.2).mul_(0.99)


def averaged(step):
    for parameter in model.parameters() if step % 3 == 2 else ():
        dist.all_reduce(parameter.data, dist.ReduceOp.AVG)


def reloaded(step):
    if step == 5:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


class Rebinding(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad


t.start()
model = t.network()
slow_weights = [parameter.detach().clone() for parameter in model.parameters()]
if sys.argv[1] == "rebinding":
    optimizer, after_update = Rebinding(model.parameters(), {}), int
else:
    optimizer, after_update = torch.optim.AdamW(model.parameters(), lr=0.01), globals()[sys.argv[1]]
for step in range(t.STEPS):
    loss = t.update(model, optimizer)
    after_update(step)
    t.report(step, loss)
t.finish(model, optimizer)
