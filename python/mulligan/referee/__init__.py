"""The referee: keeps the gate, and decides on snapshots, replays and stalls, for the ranks of every node."""
