"""Puts the hooks into a PyTorch that has just been imported."""

import os

import torch

from mulligan.hooks import answers, sharing, timeouts
from mulligan.hooks.describer import Describer
from mulligan.hooks.frees import Frees
from mulligan.hooks.memory_map import MemoryMap
from mulligan.hooks.shim import lib
from mulligan.hooks.steps import Steps


def install() -> None:
    if torch.version.cuda is None or not hasattr(lib, "mulligan_attached"):
        return
    memory_map = MemoryMap(int(os.environ["MULLIGAN_COPY_BUDGET"]))
    memory_map.install()
    frees = Frees()
    frees.install()
    Steps(memory_map, Describer(lib.mulligan_add_template), frees).install()
    answers.install()
    sharing.install()
    if torch.distributed.is_available():
        timeouts.install()
