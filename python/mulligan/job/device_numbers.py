"""Which GPUs a proxy's driver is shown, and which of them each device number of the script's stands for.

The driver stops reading its list at a GPU that it cannot find, and the log's device numbers must stay.
"""

from collections.abc import Collection, Mapping, Sequence

VISIBLE, DEVICES = "CUDA_VISIBLE_DEVICES", "MULLIGAN_DEVICES"


def variables(
    uuids: Sequence[str], broken: Collection[str] = (), lost: Collection[str] = ()
) -> dict[str, str]:
    """The UUIDs are by device number. A broken GPU may still give a context, so it is only put last."""
    visible = sorted((uuid for uuid in uuids if uuid not in lost), key=lambda uuid: uuid in broken)
    return {VISIBLE: ",".join(visible), DEVICES: ",".join(uuids)}


def ordinals(environment: Mapping[str, str], count: int) -> list[int]:
    """By device number: -1 for a lost GPU, and one that the driver refuses for a device that never was."""
    visible, devices = environment[VISIBLE].split(","), environment[DEVICES].split(",")
    known = [visible.index(uuid) if uuid in visible else -1 for uuid in devices]
    return known + [count] * (count - len(known))
