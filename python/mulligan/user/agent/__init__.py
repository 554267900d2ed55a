"""The part of user mode that runs in `mulligan run`: the gate, fault detection, checkpoints and restarts."""
