"""The step hooks: the only Python of ours that runs inside a trainer."""
