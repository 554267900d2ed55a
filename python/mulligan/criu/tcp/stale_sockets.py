"""Removes what the kernel keeps of a killed job's connections, which would hold its ports for minutes."""

import contextlib
import socket
from collections.abc import Collection

from mulligan.criu.tcp import netlink, repair
from mulligan.protocol.routes import Route, family_of

_CLOSING = (repair.FIN_WAIT1, repair.FIN_WAIT2, repair.TIME_WAIT, repair.LAST_ACK, repair.CLOSING)


def evict(ports: Collection[int], routes: Collection[Route]) -> None:
    """Only sockets that no process holds, on one of these routes or on a port that nobody listens on."""
    if not ports and not routes:
        return
    everything = list(netlink.tcp_sockets((repair.LISTEN, *_CLOSING)))
    free = set(ports) - {listed.route.source.port for listed in everything if listed.state == repair.LISTEN}
    for listed in everything:
        if not listed.held and (listed.route in routes or listed.route.source.port in free):
            try:
                netlink.destroy(listed)
            except OSError:
                _usurp(listed.route)


def _usurp(route: Route) -> None:
    """On any kernel, a connection in repair mode takes the place of one that is only waiting out its time."""
    with contextlib.suppress(OSError), socket.socket(family_of(route.source.host)) as usurper:
        repair.switch(usurper, repair.ON)
        usurper.bind(route.source.address)
        usurper.connect(route.destination.address)
