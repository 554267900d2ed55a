"""What an agent adds in a job of several nodes, where the coordinator is another process."""
