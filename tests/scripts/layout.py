"""What the scripts for parallel layouts have in common. Words on the command line choose variations."""

import sys

import torch
import training as t
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

WORDS = set(sys.argv[1:])
WIDTH = t.FEATURES


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def start():
    t.start(**({"device_id": t.DEVICE} if "eager" in WORDS else {}))


def blocks(count=2):
    return nn.Sequential(*(Block() for _ in range(count))).to(t.DEVICE)


def checkpoint(model):
    for index, block in enumerate(model if "checkpoint" in WORDS else ()):
        model[index] = checkpoint_wrapper(block)


def batches(replica, *length):
    """Ranks that share a copy of the model's activations need the same data."""
    data = torch.Generator().manual_seed(100 + replica)
    for _ in range(t.STEPS):
        yield torch.randn(2, t.BATCH, *length, WIDTH, generator=data).to(t.DEVICE).unbind()


def loss_of(outputs, targets):
    return nn.functional.mse_loss(outputs.float(), targets)


def autocast():
    return torch.autocast("cuda", torch.bfloat16, enabled="bf16" in WORDS)


def finish(optimizer):
    """Prints a digest of this rank's own part of the weights and of the optimizer's state."""
    tensors = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    t.finish(*(tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors))
