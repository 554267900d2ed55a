"""Fault tolerance for unmodified PyTorch jobs."""
