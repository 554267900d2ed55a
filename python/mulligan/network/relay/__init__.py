"""Carries many nodes' links over one connection, for `--nodes-per-relay`."""
