"""What a careful user writes for plain torchrun: a checkpoint every four steps, which a new start loads.

Rank 1 waits in step 6 for the file `go`, so that a test can do harm then, and obeys the word in it.
"""

import os
import threading
import time
from pathlib import Path

import torch
from training import DEVICE, FEATURES, RANK, STEPS, finish, network, parallel, say, start

ORDER, SAVED = Path("go"), Path("own.pt")
IS_FIRST_TRY = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"


def obey():
    say("waiting", os.getpid(), batches._workers[0].pid)
    while not ORDER.exists():
        time.sleep(0.01)
    match ORDER.read_text():
        case "raise":
            raise ValueError("a bad batch")
        case "block":
            threading.Event().wait()


start(timeout=int(os.environ.get("GROUP_TIMEOUT", 600)))
model = network().eval()
optimizer, first = torch.optim.AdamW(model.parameters(), 0.01), 0
if SAVED.exists():
    saved = torch.load(SAVED, map_location=DEVICE)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]
say("starts", RANK, first)
replica = parallel(model)
data = torch.randn(STEPS, 8, FEATURES, generator=torch.Generator().manual_seed(RANK))
batches = iter(
    torch.utils.data.DataLoader(data[first:], None, num_workers=RANK, prefetch_factor=RANK or None)
)
for step in range(first, STEPS):
    if (step, RANK) == (6, 1) and IS_FIRST_TRY:
        obey()
    loss = replica(next(batches).to(DEVICE)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    say("step", step, RANK, loss.item())
    if step % 4 == 3 and RANK == 0:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, "new.pt"
        )
        os.rename("new.pt", SAVED)
finish(model)
