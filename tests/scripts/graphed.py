"""CUDA graphs in training. `callables` captures the passes, and `whole` the all-reduce and the update too."""

import sys

import torch
import torch.distributed as dist
import training as t

t.start()
model, (inputs, targets) = t.network(), t.batch()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, capturable=True)


def whole_step():
    loss = torch.nn.functional.cross_entropy(model(inputs), targets)
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    return loss.detach()


if "callables" in sys.argv:
    model = t.parallel(torch.cuda.make_graphed_callables(model, (inputs,), num_warmup_iters=1))
    for step in range(t.STEPS):
        t.report(step, t.update(model, optimizer))
else:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        whole_step()
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = whole_step()
    for step in range(1, t.STEPS):
        for static, fresh in zip((inputs, targets), t.host_batch(), strict=True):
            static.copy_(fresh)
        graph.replay()
        t.report(step, loss)
    del graph
t.finish(model, optimizer)
