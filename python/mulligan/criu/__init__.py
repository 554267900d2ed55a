"""Dumps and restores a tree of processes with CRIU. Every call blocks, and may be made from any thread."""

from mulligan.criu.driver import Criu, candidates, find
from mulligan.criu.dump import FrozenTree
from mulligan.criu.freezer import Standstill, standstill
from mulligan.criu.restore import Restored
from mulligan.criu.tcp.netlink import local_addresses
from mulligan.criu.tcp.reconnect import redirect

__all__ = [
    "Criu",
    "FrozenTree",
    "Restored",
    "Standstill",
    "candidates",
    "find",
    "local_addresses",
    "redirect",
    "standstill",
]
