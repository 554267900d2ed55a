"""A second thread keeps reading from the device, so it is the first to meet a fault."""

import threading

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
constant, done, seen = torch.full((8,), 3.0, device=t.DEVICE), threading.Event(), set()


def poll():
    torch.cuda.set_device(t.DEVICE)
    with torch.cuda.stream(torch.cuda.Stream()):
        while not done.wait(0.005):
            seen.add(constant.sum().item())


torch.cuda.synchronize()
thread = threading.Thread(target=poll)
thread.start()
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
done.set()
thread.join()
t.say("seen", seen)
t.finish(model, optimizer)
