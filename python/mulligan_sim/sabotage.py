"""`python -m mulligan_sim.sabotage FOLDER HOW GPU` makes simulated hardware fail, telling nobody."""

import argparse
import ctypes
import fcntl
import os
from pathlib import Path

from mulligan_sim import machine

WAYS = {
    "xid": "Xid 79 through NVML; the GPU's open contexts fail",
    "ecc": "a double-bit ECC error and Xid 48 through NVML; the GPU's open contexts fail",
    "corrected": "one more corrected ECC error in NVML's count; nothing fails",
    "vanish": "NVML says that the GPU is lost; its contexts fail and no new one opens",
    "network": "the GPU's communicators report ncclRemoteError and finish nothing more",
    "flaky": "every context on the GPU dies of an ECC error after 500 to 1,500 calls",
    "abort-hangs": "ncclCommAbort does not return on this GPU",
    "slow": "the GPU's operators and matrix products take four times as long",
    "full": "another tenant takes all of the GPU's memory that is free now",
    "repair": "ends vanish, flaky, abort-hangs, slow and full",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m mulligan_sim.sabotage",
        epilog="\n".join(f"{way:12} {effect}" for way, effect in WAYS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, help="the folder that the machine was started in")
    parser.add_argument("how", choices=WAYS)
    parser.add_argument("gpu", type=int, help="the GPU's index in NVML")
    arguments = parser.parse_args()
    if not (arguments.folder / "machine").exists():
        parser.error(f"no simulated machine was started in {arguments.folder}")
    os.environ.update(machine.device_environment(arguments.folder))
    sabotage = ctypes.CDLL(str(machine.LIBRARY)).mulligan_sim_sabotage
    sabotage.restype = ctypes.c_bool
    with (arguments.folder / "board").open() as board:
        fcntl.flock(board, fcntl.LOCK_EX)
        if not sabotage(arguments.how.encode(), arguments.gpu):
            parser.error(f"the machine has no GPU {arguments.gpu}")


if __name__ == "__main__":
    main()
