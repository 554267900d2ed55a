"""The next batch is uploaded on a second stream, and the allocator is told with record_stream."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
side = torch.cuda.Stream()


def prefetch():
    inputs, targets = (tensor.pin_memory() for tensor in t.host_batch())
    with torch.cuda.stream(side):
        return inputs.to(t.DEVICE, non_blocking=True) * 2, targets.to(t.DEVICE, non_blocking=True)


upcoming = prefetch()
for step in range(t.STEPS):
    torch.cuda.current_stream().wait_stream(side)
    inputs, targets = upcoming
    for tensor in upcoming:
        tensor.record_stream(torch.cuda.current_stream())
    upcoming = prefetch()
    loss = torch.nn.functional.cross_entropy(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    t.report(step, loss)
t.finish(model, optimizer)
