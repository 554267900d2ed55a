"""Wraps parts of PyTorch that are slow to import, and that most scripts never use."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mulligan.hooks.wrapping import wrap


@dataclass
class LateWrap:
    module: str
    owner: str
    method: str
    around: Callable[..., Any]
    done: bool = False

    def attempt(self) -> None:
        """Does nothing until the script has imported the module."""
        if not self.done and (owner := getattr(sys.modules.get(self.module), self.owner, None)):
            wrap(owner, self.method, self.around)
            self.done = True
