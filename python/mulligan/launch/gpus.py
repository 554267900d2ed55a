"""Describes this node's GPUs. Simulated ones differ only in which libraries are loaded."""

import contextlib
import ctypes
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pynvml

from mulligan.errors import MulliganError
from mulligan.job.device_numbers import VISIBLE
from mulligan.job.machine import Machine

_NO_UUID = "GPU-00000000-0000-0000-0000-"
_NO_MIG = "Mulligan does not support MIG, and needs whole GPUs"


@contextlib.contextmanager
def open_machine(
    sim_gpus: int | None, spare_gpus: int, simulator_folder: Path, direct: bool = False
) -> Iterator[Machine]:
    """Leaves NVML initialised, and the devices' variables in this process's environment.

    `direct` is for trainers that load the vendor's libraries themselves, and that may have no GPU.
    """
    if sim_gpus is None:
        try:
            machine = _with_gpus(Machine(gpus=()), spare_gpus, simulated=False)
        except MulliganError:
            if not direct:
                raise
            machine = Machine(gpus=())
        yield machine
        return

    from mulligan_sim.machine import start

    simulator_folder.mkdir(mode=0o700, exist_ok=True)
    try:
        simulator = start(sim_gpus + spare_gpus, simulator_folder)
    except ValueError as error:  # a setting
        raise MulliganError(str(error)) from None
    with simulator:
        for_trainers = simulator.trainer_environment
        if direct:
            for_trainers = dict(simulator.direct_environment().items() - os.environ.items())
        machine = Machine(
            gpus=(),
            libraries={name: str(path) for name, path in simulator.libraries.items()},
            device_environment=dict(simulator.device_environment),
            trainer_environment=dict(for_trainers),
            trainer_path=tuple(map(str, simulator.trainer_path)),
            device_file=str(simulator.device_file),
        )
        os.environ.update(machine.device_environment)
        pynvml.nvmlLib = ctypes.CDLL(machine.libraries["libnvidia-ml.so.1"])
        yield _with_gpus(machine, spare_gpus, simulated=True)


def visible_gpus(gpus: Sequence[str], variable: str | None) -> list[int]:
    """The indices that CUDA_VISIBLE_DEVICES allows, in its order and by CUDA's rules.

    An entry is an index or the start of a UUID. The list ends at the first invalid entry, and a repeated one
    voids it.
    """
    if variable is None:
        return list(range(len(gpus)))
    visible: list[int] = []
    for entry in map(str.strip, variable.split(",")):
        matches = [
            index
            for index, uuid in enumerate(gpus)
            if entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return []
        visible += matches
    return visible


def hold_back_spares(machine: Machine, count: int, variable: str | None) -> Machine:
    if any(entry.strip().startswith("MIG-") for entry in (variable or "").split(",")):
        raise MulliganError(f"{VISIBLE}={variable!r} names a MIG instance: {_NO_MIG}")
    visible = visible_gpus(machine.gpus, variable)
    if not visible:
        raise MulliganError(
            f"no GPU: {VISIBLE}={variable!r} hides all {len(machine.gpus)}; unset it"
            " (it applies to --sim-gpus too)"
        )
    machine = dataclasses.replace(machine, visible=tuple(visible))
    if count == 0:
        return machine
    if count >= len(visible):
        raise MulliganError(f"--spare-gpus {count} leaves the job none of {len(visible)} GPUs; lower it")
    environment = machine.trainer_environment | {VISIBLE: ",".join(map(str, visible[:-count]))}
    return dataclasses.replace(machine, spares=tuple(visible[-count:]), trainer_environment=environment)


def _uuid_of(index: int) -> str | None:
    """One GPU must not keep a job from the others.

    None if it is not ours to use, for then CUDA does not count it. One that has failed keeps its index.
    """
    try:
        return os.fsdecode(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
    except pynvml.NVMLError as error:
        return None if error.value == pynvml.NVML_ERROR_NO_PERMISSION else f"{_NO_UUID}{index:012x}"


def _is_partitioned(uuid: str) -> bool:
    try:
        mode, _ = pynvml.nvmlDeviceGetMigMode(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:  # most GPUs have no such mode
        return False
    return bool(mode == pynvml.NVML_DEVICE_MIG_ENABLE)


def _with_gpus(machine: Machine, spare_gpus: int, simulated: bool) -> Machine:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        gpus = tuple(filter(None, map(_uuid_of, range(count))))
        reason = "the driver lists " + (f"{count}, and none of them answers this user" if count else "none")
    except pynvml.NVMLError as error:
        if simulated:
            raise
        gpus, reason = (), str(error)
    if all(uuid.startswith(_NO_UUID) for uuid in gpus):
        raise MulliganError(f"no GPU found ({reason}); to run on simulated GPUs, add --sim-gpus N")
    with contextlib.suppress(pynvml.NVMLError):  # the first proxy will say what is wrong with libcuda
        # This asks libcuda, so a compatibility package counts.
        machine = dataclasses.replace(machine, driver=pynvml.nvmlSystemGetCudaDriverVersion_v2())
    machine = hold_back_spares(dataclasses.replace(machine, gpus=gpus), spare_gpus, os.environ.get(VISIBLE))
    if all(_is_partitioned(gpus[gpu]) for gpu in machine.visible):
        raise MulliganError(f"every visible GPU is in MIG mode: {_NO_MIG}")
    return machine
