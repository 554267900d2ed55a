"""Trains a GPT or a ResNet, and after each of a few steps says how often PyTorch has waited for the GPU."""

import json
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn

from examples import gpt


def main() -> None:
    kind, *pauses = sys.argv[1:]
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    model: nn.Module
    if kind == "ResNet":
        from torchvision.models import resnet18

        model = nn.parallel.DistributedDataParallel(resnet18().to(device))
        inputs, targets = torch.randn(8, 3, 224, 224), torch.zeros(8, dtype=torch.long)
    else:
        model = gpt.parallelize(gpt.GPT(64, 2, 0.1).to(device), device, 2 if kind == "FSDP" else 1)
        inputs = targets = torch.zeros(8, gpt.CONTEXT, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(int(pauses[-1]) + 1):
            scores = model(inputs.pin_memory().to(device, non_blocking=True))
            loss = nn.functional.cross_entropy(scores.flatten(0, -2), targets.to(device).flatten())
            loss.backward()  # type: ignore[no-untyped-call]
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            if str(step) in pauses and not dist.get_rank():
                waits = sum("called a synchronizing" in str(each.message) for each in caught)
                print(json.dumps({"waits": waits}), flush=True)
                input()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
