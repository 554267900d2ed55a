"""Links between nodes. Everything here belongs to one event loop, and calls its handlers on that."""

from mulligan.network.dialer import Dialer
from mulligan.network.server import Server
from mulligan.network.session import FRAME_BYTES, Link, LinkClosed

__all__ = ["FRAME_BYTES", "Dialer", "Link", "LinkClosed", "Server"]
