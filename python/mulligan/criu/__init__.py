"""Dumps and restores a tree of processes with CRIU. Every call blocks, and may be made from any thread."""
