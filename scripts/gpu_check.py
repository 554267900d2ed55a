"""Checks Mulligan on this machine's GPU. `--help` lists the flags, and docs/hardware.md says more."""

import sys

from mulligan.gpu_check.main import main

if __name__ == "__main__":
    sys.exit(main())
