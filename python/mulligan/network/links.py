"""Links between nodes. Everything here belongs to one event loop, and calls its handlers on that."""

from mulligan.network.dialer import Dialer
from mulligan.network.lanes import Lane
from mulligan.network.rider import Rider
from mulligan.network.server import Server
from mulligan.network.session import FRAME_BYTES, Link, LinkClosed
from mulligan.network.trunk import Trunk

__all__ = ["FRAME_BYTES", "Dialer", "Lane", "Link", "LinkClosed", "Rider", "Server", "Trunk"]
