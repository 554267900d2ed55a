"""What the processes share: messages, shared memory, recovery points and the gate's rule."""
