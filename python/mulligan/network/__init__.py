"""How nodes talk to each other. Only `links` and its parts load gRPC, which does not survive a fork."""
