"""The coordinator: membership, verdicts, the recovery plan, the journal and the gRPC service."""
