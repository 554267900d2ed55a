"""Which node passes on whose messages, so that the coordinator writes to few connections. No I/O."""

from collections import defaultdict
from collections.abc import Iterable

from mulligan.coordinator.cluster.remote import RemoteHost
from mulligan.job.settings import Cluster
from mulligan.network.streams import SILENCE_SECONDS

# Those behind a relay that hangs must have left it long before they would count as lost.
_SHORTEST_TIMEOUT = 3 * SILENCE_SECONDS


def assign(hosts: Iterable[RemoteHost], cluster: Cluster, now: float) -> dict[RemoteHost, RemoteHost]:
    """Neighbours in node rank, which tend to share a rack, have the first of them that answers."""
    size = cluster.nodes_per_relay
    if not 0 < size < cluster.nodes or cluster.timeout < _SHORTEST_TIMEOUT:
        return {}
    racks: defaultdict[int, list[RemoteHost]] = defaultdict(list)
    for host in hosts:
        racks[host.hello.cluster.rank // size].append(host)
    relays: dict[RemoteHost, RemoteHost] = {}
    for rack in racks.values():
        relay = min(rack, key=lambda host: (host.is_silent(now), host.hello.cluster.rank))
        relays |= {host: relay for host in rack if host is not relay}
    return relays
