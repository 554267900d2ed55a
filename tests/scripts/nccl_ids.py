"""Two ranks give NCCL ids that cannot work, and go on after each error."""

import ctypes
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
INTERNAL_ERROR, REMOTE_ERROR = 3, 6
nccl = ctypes.CDLL(None)


def new_id():
    made = ctypes.create_string_buffer(128)
    assert nccl.ncclGetUniqueId(made) == 0
    return made.raw


def connect(unique_id):
    return nccl.ncclCommInitRankScalable(ctypes.byref(ctypes.c_void_p()), 2, RANK, 1, unique_id, None)


ours, theirs = os.pipe()
if (maker := os.fork()) == 0:
    os.write(theirs, new_id())
    os._exit(0)
os.waitpid(maker, 0)
torch.cuda.set_device(RANK)
assert connect(bytes(128)) == INTERNAL_ERROR
assert connect(os.read(ours, 128)) == REMOTE_ERROR

dist.init_process_group("gloo")
dist.broadcast_object_list(shared := [new_id()])
assert connect(shared[0]) == 0
assert connect(shared[0]) == REMOTE_ERROR

weights = torch.nn.Parameter(torch.ones(4, device="cuda"))
group = dist.new_group(backend="nccl", timeout=timedelta(seconds=1))
sys.stdout.write(f"ready {weights.sum().item()}\n")
assert weights.sum().item() == 4
dist.barrier()
if RANK == 0:  # and rank 1 exits
    try:
        dist.all_reduce(weights.detach(), group=group)
    except dist.DistBackendError as error:
        sys.stdout.write(f"refused {'ncclRemoteError' in str(error)}\n")
