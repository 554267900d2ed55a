"""What this process's PyTorch allows the hooks to do."""

import torch

from mulligan.hooks.shim import lib
from mulligan.job import torch_names


def report(problem: str, name: str, detail: str) -> None:
    lib.mulligan_report(problem.encode(), name.encode(), detail.encode())


PROBE = torch_names.Probe(torch_names.HOOKS, str(torch.__version__), report)
