"""A job with every kind of private state. With --fork it is its own launcher, and imports PyTorch once.

Each `--at "PLACE STEP RANK ACTION"` acts once in the whole job, or every time if the action ends in "!".
"""

import argparse
import atexit
import gc
import hashlib
import os
import random
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--fork", type=int)
parser.add_argument("--shard", type=int, default=1)
parser.add_argument("--clamp", action="store_true", help="change weights outside the update, unnoticed")
parser.add_argument("--alone", action="store_true", help="ranks do not share their gradients")
parser.add_argument("--at", action="append", default=[])
arguments = parser.parse_args()
step = 0


def at(place):
    for plan in arguments.at:
        where, when, who, action = plan.split()
        is_here = (where, who) == (place, os.environ.get("RANK", "0")) and when in (str(step), "-")
        if is_here and (action.endswith("!") or not Path(plan).exists()):
            Path(plan).touch()
            ACTIONS[action.removesuffix("!")]()


def fail(error):
    raise error


def damage(pattern):
    newest = max(Path("checkpoints").glob("checkpoint-*"))
    for path in newest.glob(pattern):
        os.truncate(path, path.stat().st_size - 1)


def wait_for_file():
    say("waiting")
    while not Path("go").exists():
        time.sleep(0.01)


def kill_while_saving():
    from mulligan.user.trainer import device

    read = device.Device.read

    def read_half(self, blocks):
        yield from read(self, blocks[: len(blocks) // 2])
        ACTIONS["kill"]()

    device.Device.read = read_half


def evaluate_slowly():
    training.allow(60)
    time.sleep(4)


ACTIONS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "freeze": lambda: time.sleep(600),
    "evaluate": evaluate_slowly,
    "wait": wait_for_file,
    "exit": lambda: sys.exit(3),
    "raise": lambda: fail(ValueError("the script's own")),
    "device-error": lambda: fail(RuntimeError("CUDA error: uncorrectable ECC error encountered")),
    "damage": lambda: damage("replicated.*"),
    "kill-while-saving": kill_while_saving,
}


def say(line):
    os.write(1, f"{line}\n".encode())


if not arguments.fork:
    at("import")
gc.disable()  # collecting takes a fifth of the time of these imports
import numpy  # noqa: E402
import torch  # noqa: E402
import torch._dynamo  # noqa: E402 - optimizers import it
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

from mulligan import user  # noqa: E402

gc.freeze()
gc.enable()


class Data:
    def __init__(self):
        self.position, self.total = 0, torch.zeros((), device=device)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        at("load")
        vars(self).update(state)


def launch():
    """Returns in the ranks. Like torchrun, but it ends the others the moment that one has failed."""
    pids, store = set(), Path(f"store.{os.getpid()}").resolve()
    for rank in range(arguments.fork):
        if (pid := os.fork()) == 0:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(arguments.fork))
            return f"file://{store}"
        pids.add(pid)
    code = 0
    while pids:
        pid, status = os.wait()
        pids.remove(pid)
        if status and not code:
            code = max(os.waitstatus_to_exitcode(status), 1)
            for other in pids:
                os.kill(other, signal.SIGTERM)
    os._exit(code)


def parallelize(model):
    if "RANK" not in os.environ or arguments.alone:
        return model
    if arguments.shard == 1:
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.005)
    from torch.distributed.fsdp import fully_shard

    shape = (dist.get_world_size() // arguments.shard, arguments.shard)
    mesh = dist.init_device_mesh(device.type, shape, mesh_dim_names=("replica", "shard"))
    return fully_shard(model, mesh=mesh if shape[0] > 1 else mesh["shard"])


def update():
    at("gate")
    optimizer.step()
    at("update")
    scheduler.step()
    optimizer.zero_grad()


def digest():
    tensors = [*model.state_dict().values(), data.total, torch.rand(1, device=device), torch.rand(1)]
    tensors += [tensor for state in optimizer.state.values() for tensor in state.values()]
    local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in local)).hexdigest()


rendezvous = launch() if arguments.fork else None
rank, device = int(os.environ.get("RANK", 0)), torch.device(arguments.device)
if device.type == "cuda":
    torch.cuda.set_device(device := torch.device("cuda", rank))
if "RANK" in os.environ:
    backend, size = "nccl" if device.type == "cuda" else "gloo", int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, rendezvous, rank=rank, world_size=size)

torch.manual_seed(0)
layers = (
    nn.Linear(16, 48),
    nn.BatchNorm1d(48),
    nn.Dropout(0.2),
    nn.Linear(48, 48),
    nn.Tanh(),
    nn.Linear(48, 4),
)
model = parallelize(nn.Sequential(*layers).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
for seed in (torch.manual_seed, random.seed, numpy.random.seed):
    seed(1 + rank)
data, generator = Data(), torch.Generator().manual_seed(100 + rank)

with user.register(replicated=[model, optimizer, scheduler], private=[data, generator]) as training:
    first = training.load()
    torch.rand(1)  # as a DataLoader's iterator does
    say(f"start rank {rank} step {first} pid {os.getpid()}")
    for step in training.steps(arguments.steps, update):
        at("forward")
        if arguments.clamp:
            next(model.parameters()).data.mul_(0.99)
        data.position += 1
        noise = random.random() + numpy.random.rand() + torch.rand(()).item() + data.position / 100
        inputs = (torch.randn(8, 16, generator=generator) + noise).to(device)
        loss = (model(inputs) - inputs[:, :4]).square().mean()
        at("backward")
        loss.backward()
        data.total += loss.detach()
        say(f"step {step} rank {rank} loss {loss.item()!r}")

at("end")
say(f"digest rank {rank} {digest()}")
atexit.register(at, "exit")
if dist.is_initialized():
    dist.destroy_process_group()
