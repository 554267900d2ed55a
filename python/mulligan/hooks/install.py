"""Puts the hooks into a PyTorch that has just been imported."""

import os

import torch

from mulligan.hooks import answers, cute_dsl, operators, saves, sharing
from mulligan.hooks.probe import PROBE
from mulligan.hooks.shim import lib
from mulligan.job.torch_names import Feature


def install() -> None:
    if torch.version.cuda is None or not hasattr(lib, "mulligan_attached"):
        return
    PROBE.start()
    if torch.distributed.is_available() and PROBE.allows(Feature.TIMEOUTS):
        from mulligan.hooks.timeouts import Timeouts

        Timeouts().install()
    cute_dsl.install()
    saves.install()
    if PROBE.allows(Feature.DOWNLOADS):
        answers.install()
        operators.install()
    if PROBE.allows(Feature.SHARING):
        sharing.install()
    if PROBE.allows(Feature.STEPS):
        _install_steps()


def _install_steps() -> None:
    """Even to import these takes names that may be missing."""
    from mulligan.hooks.frees import Frees
    from mulligan.hooks.memory_map import MemoryMap
    from mulligan.hooks.state_metadata import StateMetadata
    from mulligan.hooks.steps import Steps

    frees, metadata = Frees(), StateMetadata(lib.mulligan_add_template)
    frees.install()
    memory_map = MemoryMap(int(os.environ["MULLIGAN_COPY_BUDGET"]), frees, metadata.frozen_parameters)
    if PROBE.allows(Feature.MEMORY_MAP):
        memory_map.install()
    Steps(memory_map, metadata, frees).install()
