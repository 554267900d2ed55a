"""`make gpu-check`: does Mulligan work on this machine's GPU? docs/hardware.md describes it."""
