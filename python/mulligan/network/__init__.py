"""Links between nodes. All of it belongs to one event loop, and calls its handlers on that.

A link outlives the gRPC streams that transport it. Importing the dialer or the server loads gRPC, which does
not survive a fork.
"""
