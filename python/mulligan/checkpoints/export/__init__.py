"""Turns the device memory in a checkpoint into state dicts that plain PyTorch loads."""
