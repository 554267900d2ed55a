"""The hooks: Mulligan's Python inside a trainer. Start at `install.py`."""
