"""The proxy: the process that owns a trainer's GPU context and runs its log. Start at `main.py`."""
