"""Trains a stack of layers, saves its state every few steps in one of three ways, and prints its times."""

import argparse
import json
import math
import time
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

LAYERS, BATCH = 16, 64
BYTES_A_PARAMETER = 12  # a float, and Adam's two


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("way", choices=["mulligan", "torch.save", "async_save"])
    parser.add_argument("state_bytes", type=int)
    parser.add_argument("every", type=int)
    parser.add_argument("steps", type=int)
    arguments = parser.parse_args()

    width = math.isqrt(arguments.state_bytes // BYTES_A_PARAMETER // LAYERS)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, False, "cuda") for _ in range(LAYERS)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs = torch.randn(BATCH, width, device="cuda")
    pending: Future[Any] | None = None
    for step in range(1, arguments.steps + 1):
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        trained = time.perf_counter()
        if step % arguments.every == 0 and arguments.way != "mulligan":
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            if arguments.way == "torch.save":
                torch.save(state, "state.pt")
            else:
                if pending:
                    pending.result()
                saving = dcp.async_save(state, checkpoint_id=str(step), no_dist=True)  # type: ignore[attr-defined]
                assert isinstance(saving, Future)
                pending = saving
        print(json.dumps({"step": step, "saving": time.perf_counter() - trained}), flush=True)
        input()
    if pending:
        pending.result()


if __name__ == "__main__":
    main()
