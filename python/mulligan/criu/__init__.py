"""Dumps and restores a tree of processes with CRIU. Every call blocks, and may be made from any thread."""

from mulligan.criu.driver import Criu
from mulligan.criu.dump import Frozen
from mulligan.criu.errors import CriuError, Unavailable
from mulligan.criu.find import candidates, find
from mulligan.criu.netlink import local_addresses
from mulligan.criu.redirects import redirect
from mulligan.criu.restore import Restored
from mulligan.criu.routes import Endpoint, Route, Survey
from mulligan.criu.standstill import Standstill, standstill

__all__ = [
    "Criu",
    "CriuError",
    "Endpoint",
    "Frozen",
    "Restored",
    "Route",
    "Standstill",
    "Survey",
    "Unavailable",
    "candidates",
    "find",
    "local_addresses",
    "redirect",
    "standstill",
]
