"""What is decided at each step: the gate, snapshots, validation, stalls and stragglers."""
