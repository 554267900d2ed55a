"""Each workload under its own launcher, with and without faults. docs/compatibility.md has the same table."""

import math
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from mulligan.coordinator import journal
from tests.harness.cluster import TIMEOUT
from tests.harness.shell import TORCHRUN, TWO_RANKS, Shell

SCRIPTS = Path(__file__).parents[1] / "workloads/scripts"
STEPS = 6
FAULTS = [
    "kill:rank=0,step=2,phase=forward",
    "nccl:rank=0,step=3,phase=collective",
    "sticky:rank=1,step=4,phase=backward",
    "kill:rank=1,step=5,phase=optimizer",
]
REPLICATED = ["peer", "own", "peer", "peer"]
SHARDED = ["memory", "own", "memory", "memory"]
ACCELERATE = "accelerate launch --multi_gpu --num_processes 2 --mixed_precision fp16 --main_process_port PORT"
DEEPSPEED = "deepspeed --num_gpus 2 --master_addr 127.0.0.1 --master_port PORT"


class Workload(NamedTuple):
    launcher: list
    command: str
    sources: list
    ranks: int = 2


WORKLOADS = {
    "trainer": Workload(TWO_RANKS, "with_trainer.py", REPLICATED),
    "trainer-lora": Workload(TWO_RANKS, "with_trainer.py lora", REPLICATED),
    "accelerate": Workload(ACCELERATE.split(), "with_accelerate.py", REPLICATED),
    "lightning": Workload([sys.executable], "with_lightning.py", REPLICATED),
    "resnet": Workload(TWO_RANKS, "resnet.py", REPLICATED),
    "lstm-spawn": Workload([sys.executable], "lstm.py", REPLICATED),
    **{
        f"deepspeed-{stage}": Workload(DEEPSPEED.split(), f"with_deepspeed.py --stage {stage}", SHARDED)
        for stage in (1, 2, 3)
    },
    "megatron": Workload([*TORCHRUN, "--nproc-per-node", "4"], "with_megatron.py", ["memory"] * 4, ranks=4),
}


@pytest.fixture(autouse=True)
def model(request):
    """Downloaded here, so that the jobs can run offline."""
    if "trainer" in request.node.name:
        from huggingface_hub import snapshot_download

        files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
        snapshot_download("distilbert/distilgpt2", allow_patterns=files)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run(workload, folder, faults):
    """The script's lines, and a function from a kind of event to the journal's entries."""
    folder.mkdir()
    shell = Shell(folder)
    # Transformers would fetch kernels that exist only as machine code, which the simulator cannot run.
    shell.environment |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    script, *arguments = workload.command.split()
    launcher = [free_port() if word == "PORT" else word for word in workload.launcher]
    # With no copy budget, gradients and outputs are presumed dead, as they are in a large model.
    flags = ["--job-dir", "job", "--sim-gpus", workload.ranks, "--copy-budget", 0]
    flags += [f"--inject={fault}" for fault in faults]
    process = shell.start("run", *flags, "--", *launcher, SCRIPTS / script, *arguments)
    try:
        out, errors = process.communicate(timeout=3 * TIMEOUT)
    finally:
        process.kill()
    assert process.returncode == 0, errors[-8000:]
    events = list(journal.read(folder / "job/journal.jsonl"))
    lines = sorted(line for line in out.splitlines() if line.startswith("rank "))
    return lines, lambda kind: [entry for entry in events if entry["event"] == kind]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_gives_the_same_bits_after_faults(name, tmp_path):
    workload = WORKLOADS[name]
    expected, events = run(workload, tmp_path / "clean", [])
    losses = [float(line.split()[4]) for line in expected if " step " in line]
    assert len(losses) == STEPS * workload.ranks and all(map(math.isfinite, losses))
    assert sum(" digest " in line for line in expected) == workload.ranks
    assert not events("fault") and not events("unprotected")
    assert {entry["result"] for entry in events("validated")} <= {"passed"}

    lines, events = run(workload, tmp_path / "faults", FAULTS)
    assert len(events("injected")) == len(FAULTS)
    assert lines == expected
    assert [entry["source"] for entry in events("recovered")] == workload.sources, events("recovered")
