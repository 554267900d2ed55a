"""The machine's first process. It forks the layouts service, the fabric, and an executor per client."""

import fcntl
import gc
import os
import select
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable

from mulligan_sim import layouts, sockets


def _die_with_starter() -> None:
    """Has the kernel kill this process group when standard input ends, whatever it is doing then."""
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:
        sys.exit()


def _fork(serve: Callable[[socket.socket], None], own: socket.socket, *others: socket.socket) -> None:
    if os.fork():
        own.close()
        return
    try:
        for other in others:
            other.close()
        serve(own)
    except (EOFError, ConnectionError):
        pass  # the client is gone
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def main() -> None:
    _die_with_starter()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    warnings.simplefilter("ignore")  # the trainer has given PyTorch's warnings already
    for_layouts, for_fabric, for_executors = (socket.socket(fileno=int(text)) for text in sys.argv[1:])
    _fork(layouts.serve, for_layouts, for_fabric, for_executors)

    # These import torch, which takes seconds: once for all executors, and not before layouts are served.
    gc.disable()
    from mulligan_sim import executor, switch

    gc.freeze()  # or each child's first collection would copy every page of PyTorch's objects
    gc.enable()
    _fork(switch.serve, for_fabric, for_executors)
    while True:
        _fork(executor.serve, sockets.accept(for_executors), for_executors)


if __name__ == "__main__":
    main()
