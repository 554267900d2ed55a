"""In step 4, rank 0's update launches the same kernels on the same blocks as the others', and is another."""

import sys

import torch
import torch.distributed as dist
import training as t


class Damped(torch.optim.Optimizer):
    damping = 1.0

    @torch.no_grad()
    def step(self):
        weight.add_(weight.grad, alpha=-self.defaults["lr"] * self.damping)


t.start()
weight = torch.zeros(t.FEATURES, device=t.DEVICE, requires_grad=True)
momenta = torch.zeros(2, t.FEATURES, device=t.DEVICE)
optimizer = Damped([weight], {"lr": 0.1}) if "scalar" in sys.argv else torch.optim.SGD([weight], 0.1, 0.9)
for step in range(t.STEPS):
    is_odd = (t.RANK, step) == (0, 4)
    gradients, _ = t.batch()
    dist.all_reduce(gradients)
    weight.grad = gradients[1 if is_odd and "slice" in sys.argv else 0]
    optimizer.state[weight]["momentum_buffer"] = momenta[1 if is_odd and "state" in sys.argv else 0]
    optimizer.damping = 0.5 if is_odd else 1.0
    optimizer.step()
    t.report(step, weight[0])
t.finish(weight)
