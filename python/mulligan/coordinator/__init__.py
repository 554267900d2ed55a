"""The coordinator decides for the whole job: when the gate opens, how to recover, and when to save."""
