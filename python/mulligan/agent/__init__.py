"""The agent: holds each of a node's trainers' log and snapshots, runs its proxy, and carries out orders."""
