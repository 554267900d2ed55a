"""Dumps and restores a tree of processes with CRIU. Every call blocks, and may be made from any thread."""

from mulligan.criu.driver import Criu
from mulligan.criu.dump import FrozenTree
from mulligan.criu.find import candidates, find
from mulligan.criu.freezer import Standstill, standstill
from mulligan.criu.restore import Restored
from mulligan.criu.tcp.netlink import local_addresses
from mulligan.criu.tcp.redirects import redirect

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
