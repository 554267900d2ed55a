"""The coordinator's gRPC interface: the modules generated from protos/, and a client."""
