"""The part of user mode that runs in `mulligan run`: the gate, verdicts, checkpoints and restarts."""
