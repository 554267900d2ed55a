"""What the coordinator adds in a job of several nodes: membership, leases and failover."""
