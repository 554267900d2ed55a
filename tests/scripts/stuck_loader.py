"""In step 2 the last rank computes on its host for a while. In step 4 its loader's worker waits for a
writer of the FIFO `hold`, and holds the GIL meanwhile. Any EINTR there, or signal to a rank, is an error.
"""

import ctypes
import os
import signal
import sys
import threading
import time

import torch
import training as t

BUSY_SECONDS = float(sys.argv[1])
IS_LAST = t.RANK == t.RANKS - 1


def open_a_shard():
    assert ctypes.PyDLL(None).open(b"hold", os.O_RDONLY) >= 0


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 4 and IS_LAST:
            open_a_shard()
        return index


def log_metrics():
    threading.Event().wait()


signals = []
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGCHLD}:
    signal.signal(number, lambda number, _: signals.append(number))
threading.Thread(target=log_metrics, daemon=True).start()
t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in torch.utils.data.DataLoader(Shards(), None, num_workers=1):
    end = time.monotonic() + BUSY_SECONDS
    while step == 2 and IS_LAST and time.monotonic() < end:
        pass
    t.report(step, t.update(model, optimizer))
assert not signals, signals
t.finish(model, optimizer)
