"""The example's GPT on two ranks, trained for ever, as one of the ways to survive a fault would have it.

Each rank reports every step that counts, with its pid. The peers run on CPUs.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from examples import gpt

_HOST = "127.0.0.1"


class Training:
    def __init__(self, device: str, pause: float) -> None:
        torch.manual_seed(0)
        self.network = gpt.GPT(64, 2, 0.1).to(device)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), lr=3e-3)
        self._device, self._pause = device, pause

    def step(
        self, model: nn.Module, optimizer: Any, after_backward: Callable[[], None] = lambda: None
    ) -> None:
        time.sleep(self._pause)
        optimizer.zero_grad()
        start = torch.randint(gpt.VOCAB, (8, 1))
        text = ((start + 7 * torch.arange(gpt.CONTEXT + 1)) % gpt.VOCAB).to(self._device)
        loss = nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        loss.backward()  # type: ignore[no-untyped-call]
        after_backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        loss.item()

    def state(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])


def _report(step: int) -> None:
    gpt.say(
        json.dumps(
            {"rank": int(os.environ["RANK"]), "step": step, "pid": os.getpid(), "time": time.monotonic()}
        )
    )


def _train(device: str, arguments: argparse.Namespace, check: Callable[[], None] = lambda: None) -> None:
    """With `--faults-every`, it saves at the interval that Young's formula gives for the measured cost."""
    training, file, step = Training(device, arguments.pause), Path("state.pt"), 0
    if file.exists():
        training.load(state := torch.load(file))
        step = state["step"]
    model, due = nn.parallel.DistributedDataParallel(training.network, bucket_cap_mb=0.1), 0.0
    while True:
        training.step(model, training.optimizer, check)
        _report(step := step + 1)
        if arguments.faults_every and not dist.get_rank() and (start := time.monotonic()) > due:
            torch.save({**training.state(), "step": step}, "new.pt")
            Path("new.pt").replace(file)
            due = start + math.sqrt(2 * (time.monotonic() - start) * arguments.faults_every)


def with_mulligan(arguments: argparse.Namespace) -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    _train("cuda", arguments)


def with_torchrun(arguments: argparse.Namespace) -> None:
    # The launcher's store still has the addresses of the processes that it has ended.
    store: Store = TCPStore(_HOST, int(os.environ["MASTER_PORT"]))
    store = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    _train("cpu", arguments)


def with_in_process_restart(arguments: argparse.Namespace) -> None:
    """It can neither bring back a process nor abort Gloo. So after a SIGUSR1, both ranks raise at once."""
    from nvidia_resiliency_ext import inprocess

    def check() -> None:
        seen = struck.clone()
        dist.all_reduce(seen)
        if seen:
            struck.zero_()
            raise RuntimeError("a fault")

    def attempt(call_wrapper: inprocess.CallWrapper = None) -> None:
        store = PrefixStore(f"attempt {call_wrapper.iteration}", launchers)
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
        _train("cpu", arguments, check)

    struck = torch.zeros(1)
    signal.signal(signal.SIGUSR1, lambda *_: struck.fill_(1))
    launchers = TCPStore(_HOST, int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        launchers.set("port", str(TCPStore(_HOST, 0, is_master=True).port))
    waits = "monitor_thread_interval", "monitor_process_interval", "last_call_wait"
    tuning = dict.fromkeys(waits if arguments.tuned else (), timedelta(milliseconds=50))
    own_store = {"host_name": _HOST, "port": int(launchers.get("port"))}
    inprocess.Wrapper(store_kwargs=own_store, **tuning)(attempt)()


def with_torchft(arguments: argparse.Namespace) -> None:
    """Runs the lighthouse, and starts a replica again as soon as it has died."""
    from torchft.coordination import LighthouseServer

    def supervise(rank: str) -> None:
        variables = os.environ | {"RANK": rank, "TORCHFT_LIGHTHOUSE": f"http://{_HOST}:{port}"}
        command = sys.executable, __file__, "replica", "--pause", str(arguments.pause)
        while subprocess.run(command, env=variables, check=False).returncode == -signal.SIGKILL:
            pass
        os._exit(1)

    tuning = (
        {"join_timeout_ms": 100, "quorum_tick_ms": 10, "heartbeat_timeout_ms": 300} if arguments.tuned else {}
    )
    lighthouse = LighthouseServer(f"{_HOST}:0", 1, **tuning)
    port = lighthouse.address().rpartition(":")[2]
    threading.Thread(target=supervise, args="1").start()
    supervise("0")


def with_replica(arguments: argparse.Namespace) -> None:
    import torchft

    def average() -> None:
        """Its own DDP wrapper fails an assertion when a peer dies."""
        gradients = [each.grad for each in training.network.parameters() if each.grad is not None]
        flat = nn.utils.parameters_to_vector(gradients)
        manager.allreduce(flat).wait()
        nn.utils.vector_to_parameters(flat, gradients)

    training, store = Training("cpu", arguments.pause), TCPStore(_HOST, 0, is_master=True)
    place = {"rank": 0, "world_size": 1, "store_addr": _HOST, "store_port": store.port, "hostname": _HOST}
    group = torchft.ProcessGroupGloo(timeout=timedelta(seconds=5))
    manager = torchft.Manager(group, training.load, training.state, 1, replica_id=os.environ["RANK"], **place)
    optimizer = torchft.Optimizer(manager, training.optimizer)
    while True:
        before = manager.batches_committed()
        training.step(training.network, optimizer, average)
        if manager.batches_committed() != before and manager.is_participating():
            _report(manager.current_step())


def main() -> None:
    ways = {name[5:]: way for name, way in globals().items() if name.startswith("with_")}
    parser = argparse.ArgumentParser()
    parser.add_argument("way", choices=ways)
    parser.add_argument("--pause", type=float, default=0, help="seconds of host work in a step")
    parser.add_argument("--faults-every", type=float, default=0, help="seconds")
    parser.add_argument("--tuned", action="store_true", help="shorter waits than the defaults")
    arguments = parser.parse_args()
    ways[arguments.way](arguments)


if __name__ == "__main__":
    main()
