"""What these scripts print. Like them, it knows nothing of Mulligan."""

import hashlib
import os

import torch


def say(rank, *words):
    """In one write, because the ranks share their output."""
    os.write(1, (" ".join(map(str, ("rank", rank, *words))) + "\n").encode())


def say_digest(rank, state):
    sha = hashlib.sha256()
    for leaf in torch.utils._pytree.tree_leaves(state):
        if torch.is_tensor(leaf):
            sha.update(leaf.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    say(rank, "digest", sha.hexdigest()[:24])
