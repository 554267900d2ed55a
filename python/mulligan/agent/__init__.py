"""The agent: holds each trainer's log and snapshots, runs its proxy, and keeps the gate."""
