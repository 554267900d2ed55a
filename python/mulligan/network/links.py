"""Links between nodes. Everything here belongs to one event loop, and calls its handlers on that."""

from mulligan.network.dialer import Dialer
from mulligan.network.relay.mux import MuxStream
from mulligan.network.relay.mux_connection import MuxConnection
from mulligan.network.relay.mux_transport import MuxTransport
from mulligan.network.server import Server
from mulligan.network.session import FRAME_BYTES, Link, LinkClosed

__all__ = [
    "FRAME_BYTES",
    "Dialer",
    "Link",
    "LinkClosed",
    "MuxConnection",
    "MuxStream",
    "MuxTransport",
    "Server",
]
