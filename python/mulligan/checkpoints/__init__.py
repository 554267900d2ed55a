"""Checkpoints on disk: their format, and the folder that holds them. docs/checkpoints.md describes both."""
