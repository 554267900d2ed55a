"""Dumps and restores a tree of processes with CRIU. Every call blocks, and may be made from any thread."""

from mulligan.criu.driver import Criu
from mulligan.criu.dump import Frozen
from mulligan.criu.errors import CriuError, Unavailable
from mulligan.criu.find import candidates, find
from mulligan.criu.restore import Restored

__all__ = ["Criu", "CriuError", "Frozen", "Restored", "Unavailable", "candidates", "find"]
