"""A proxy's life: dispatch, and after every freeze a recovery. The agent starts it."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from mulligan._native import ffi, lib
from mulligan.faults import FaultKind
from mulligan.host import binding, variables
from mulligan.job import device_numbers
from mulligan.job.machine import LIBRARIES
from mulligan.protocol import messages
from mulligan.protocol.channel import DamagedLog
from mulligan.proxy import arena, vendor
from mulligan.proxy.context import Context
from mulligan.proxy.gate import Gate
from mulligan.proxy.held_update import HeldUpdates
from mulligan.proxy.link import Link
from mulligan.proxy.loop import END
from mulligan.proxy.recovery import recover
from mulligan.proxy.vendor import Failure, Fatal, Frozen, VendorError, allow_slow, state

_QUIET_SECONDS = 0.5
_SWITCH_SECONDS = 0.0002  # for which a thread that copies a snapshot can keep the device thread waiting
_REQUIRED = ("libcuda", "libcudart")
# cuBLASLt and cuDNN compile some kernels at run time, and open the compiler by its bare name.
_OPTIONAL = ("libnvrtc", "libcublasLt", "libcublas", "libnccl")
# These are large, and many jobs never call them. Each is given with the one that must be loaded before it.
_ON_DEMAND = {
    "libcudnn": "",
    "libcufft": "",
    "libcusolver": "libcusparse",
    "libcusparse": "",
}
# Their files, and those that they load by themselves, in the order of need.
_ON_DEMAND_FILES = "cudnn.", "cudnn_graph.", "cudnn_ops.", "cudnn_", "cufft.", "cusparse.", "cusolver."


def _load_libraries(libraries: Mapping[str, str]) -> None:
    """Loads the same files as the trainer, including those that the libraries open by bare name."""
    sonames = {soname.partition(".")[0]: soname for soname in libraries if soname in LIBRARIES}
    required = [sonames[name] for name in _REQUIRED]
    companions = [name for name in libraries if name not in LIBRARIES]
    for soname in (*required, *(sonames[name] for name in _OPTIONAL), *companions):
        error = lib.mg_load_library(soname.encode(), libraries[soname].encode())
        # A program that is not PyTorch may have no use for the others, and is told if it does.
        if error and soname in required:
            raise Fatal(f"the proxy cannot load {soname}: {ffi.string(error).decode()}")
    for name, needed in _ON_DEMAND.items():
        first = libraries[sonames[needed]].encode() if needed else ffi.NULL
        lib.mg_offer_library(sonames[name].encode(), libraries[sonames[name]].encode(), first)


def _preload(mapped: Sequence[str]) -> None:
    """A failure is left for the first call to meet."""
    for name in _ON_DEMAND_FILES:
        for path in (path for path in mapped if Path(path).name.startswith(f"lib{name}")):
            lib.mg_load_library(b"", os.fsencode(path))


def _dispatch(context: Context, gate: Gate, held_updates: HeldUpdates) -> NoReturn:
    while True:
        cut, cursor = gate.cut, state.cursor
        mode = lib.MG_SERVE | (lib.MG_FIND_CUT if cut.wanted else 0)
        stop = context.loop.run(END, mode, _QUIET_SECONDS if cut.anywhere else None)
        if stop == lib.MG_AT_CUT or (stop == lib.MG_TIMED_OUT and cursor == state.channel.tail):
            gate.at_cut()
        elif stop == lib.MG_EXPORT:
            gate.at_read()
        elif stop == lib.MG_MANUAL:
            operation = context.channel.record(state.cursor).op
            if operation == lib.MG_OP_update_begin:
                held_updates.at_begin()
            elif operation == lib.MG_OP_update_end:
                gate.at_end()
            else:
                context.apply()


def _dispatch_until_damage(context: Context, gate: Gate, held_updates: HeldUpdates) -> None:
    """Damage to the log is reported as a fault, because a recovery may be able to start after it."""
    try:
        _dispatch(context, gate, held_updates)
    except DamagedLog as error:
        context.injector.arm(False)
        context.link.send(messages.Failed(FaultKind.DAMAGE, str(error), position=error.position))


def _stand_by(link: Link) -> messages.Start:
    load = link.read()
    assert isinstance(load, messages.Load)
    _load_libraries(load.libraries)
    _preload(load.mapped)
    if load.binding:
        binding.adopt(load.binding)
        # This takes no memory on any GPU, unlike a context. A process that it fails in never gets a driver.
        if lib.mg_call_cuInit(0):
            os._exit(1)
    gc.freeze()
    start = link.read_start()
    binding.adopt(start.binding)
    # NCCL reads its own at the first call, which is still to come. The driver's are the same, if it has.
    variables.replace(start.environment)
    state.ordinals = device_numbers.ordinals(start.environment, lib.MG_MAX_DEVICES)
    return start


def _start_driver(is_replacement: bool) -> None:
    """For a replacement, a failure is not fatal: the driver has worked before, and may only need time.

    Nor is it if all the trainer's GPUs are lost, since a recovery may find it another.
    """
    state.channel.activity = lib.MG_BUSY
    try:
        with allow_slow():
            vendor.call("cuInit", 0)
    except VendorError as error:
        if is_replacement or 0 not in state.ordinals:
            raise
        raise Fatal(
            f"the CUDA driver does not start ({error}); see what `nvidia-smi` and `mulligan doctor` say"
        ) from None


def _serve(start: messages.Start, link: Link) -> NoReturn:
    context = Context(start, link)
    gate = Gate(context)
    held_updates = HeldUpdates(context, gate, start.board)
    link.listen(context.communicators.on_freeze)
    started, recovering = False, start.replacement
    while True:
        try:
            if not started:
                _start_driver(start.replacement)
                arena.reserve(start.pinned)
                started = True
            if recovering:
                recover(context)
            else:
                context.loop.read_inbox()
                context.injector.arm(True)
            _dispatch_until_damage(context, gate, held_updates)
        except Frozen:
            pass
        except (Failure, VendorError) as error:
            message = (error.failure() if isinstance(error, VendorError) else error).message
            context.injector.arm(False)
            context.loop.output.flush()  # it may be killed next
            link.send(message)
            if isinstance(message, messages.AddressRefused) or (
                isinstance(message, messages.Failed) and message.kind.loses_context
            ):
                _await_end(link)
        recovering = True


def _await_end(link: Link) -> NoReturn:
    """Leaving by itself would look like a second fault."""
    while True:
        link.inbox.get()


def main() -> NoReturn:
    # A scheduler may send its warning to every process, and the checkpoint that follows needs this one.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    lib.mg_be_punctual()
    sys.setswitchinterval(_SWITCH_SECONDS)
    link = Link(int(sys.argv[1]))
    try:
        _serve(_stand_by(link), link)
    except (Fatal, DamagedLog) as error:
        link.send(messages.Stop(str(error)))
    except Exception as error:
        traceback.print_exc()
        link.send(messages.Stop(f"internal error in the proxy: {error!r}"))
    os._exit(1)
