"""Lets the shim show the Python stacks of a trainer and of its workers. See proxy/shim/stacks.c."""

import faulthandler
import multiprocessing
import multiprocessing.util
import sys

from mulligan.hooks.shim import lib

_STANDARD_ERROR = 2


def install() -> None:
    # Python's own handler can write them without the GIL. The shim keeps it, and gives the signal back.
    lib.mulligan_lend_signal()
    faulthandler.register(lib.MG_STACKS_SIGNAL, _STANDARD_ERROR, all_threads=True)
    lib.mulligan_keep_handler()
    multiprocessing.util.register_after_fork(install, lambda _: lib.mulligan_serve_stacks())
    is_worker = multiprocessing.parent_process() or "--multiprocessing-fork" in sys.orig_argv
    if is_worker or lib.mulligan_attached():  # any other process begins to serve when it first uses a GPU
        lib.mulligan_serve_stacks()
