"""This node's share of writing and restoring a checkpoint."""
