"""When checkpoints are taken, what they hold, and rewinds to them."""
