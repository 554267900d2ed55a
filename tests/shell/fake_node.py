"""The `mulligan` program on a node whose GPUs and job are fakes, so that the launcher is tested alone.

FAKE_GPUS is the number of GPUs. FAKE_JOB names a way for the job to misbehave.
"""

import asyncio
import os
import subprocess
import sys
import time
import types

from mulligan.errors import MulliganError


class Job:
    may_outlast_command = False

    def __init__(self, settings, machine, journal, command, resumed):
        self.command, self.served = command, self
        self.settings, self.machine, self.journal = settings, machine, journal
        self.flaw = os.environ.get("FAKE_JOB")

    async def __aenter__(self):
        if self.flaw == "slow-start":
            self.journal.write("entering")
            while not (self.settings.job_dir / "go").exists():
                await asyncio.sleep(0.01)
        self.stopped = asyncio.get_running_loop().create_future()
        self.proxy = None
        self.journal.write("settings", **vars(self.settings))
        return self

    async def __aexit__(self, *_):
        self.journal.write("leaving", proxy_alive=self.proxy.poll() is None if self.proxy else None)
        if self.flaw == "stuck-exit":
            time.sleep(600)
        if self.proxy:
            self.proxy.terminate()
            self.proxy.wait()

    def start(self):
        self.proxy = subprocess.Popen(["sleep", "600"])
        self.command.start(
            self.settings.command, {**self.command.environment, **self.machine.trainer_environment}
        )

    def status(self):
        rank = dict.fromkeys(
            ("rank", "step", "gpu", "trainer_pid", "round_trips", "private_bytes", "snapshot_bytes"), 0
        )
        rank |= {"gpu_uuid": "GPU-0", "proxy_pid": self.proxy.pid if self.proxy else 0, "calls": 2**40}
        rank |= {"protection": "memory", "protection_reason": "[/bold] no peer\x1b[2J"}
        return {
            "state": "running",
            "recoveries": 0,
            "ranks": [rank | {"log_bytes": 3072, "snapshot_step": None}],
        }

    def read_log(self, rank, whole):
        self.check(rank)
        call = {"position": 0, "step": 0, "name": "cudaLaunchKernel", "thread": 0, "device": 0, "stream": "0"}
        call |= {
            "kernel": "[/red]" + "k" * 300,
            "bytes": 64,
            "arguments": {"z": "1", "a": "2"},
            "state": "done",
        }
        calls = [call | {"index": index} for index in range(20_000 if whole else 2)]
        return {"rank": rank, "step": 0, "dispatched": 0, "logged": 128, "truncated": 0, "calls": calls}

    def inject(self, fault):
        self.check(fault.rank or 0)
        self.journal.write("injected", fault=str(fault))
        if fault.kind == "lost":
            self.stopped.set_result(MulliganError("rank 0 lost its GPU"))
        if fault.kind == "hang":
            asyncio.get_running_loop().call_soon(lambda: 1 / 0)

    def check(self, rank):
        if rank != 0:
            raise MulliganError(f"there is no rank {rank}")

    def summary(self):
        return {"steps": 3, "ranks": [{"rank": 0, "calls": 5, "round_trips": 1}]}


if __name__ == "__main__":
    sys.modules["mulligan.launch.single_node"] = types.SimpleNamespace(SingleNodeJob=Job)
    sys.modules["pynvml"] = types.SimpleNamespace(
        NVMLError=LookupError,
        nvmlInit=lambda: None,
        nvmlSystemGetCudaDriverVersion_v2=lambda: int(os.environ.get("FAKE_CUDA", 13000)),
        nvmlDeviceGetCount=lambda: int(os.environ.get("FAKE_GPUS", 2)),
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda _: "Fake",
        nvmlDeviceGetHandleByUUID=lambda uuid: uuid,
        nvmlDeviceGetMigMode=lambda _: (0, 0),
        NVML_DEVICE_MIG_ENABLE=1,
        nvmlDeviceGetUUID=lambda index: f"GPU-{index}",
    )
    if os.environ.get("FAKE_JOB") == "stuck-exit":
        from mulligan.launch import agent_process

        agent_process.ENDING_SECONDS = 1.0

    from mulligan.cli.app import main

    main()
