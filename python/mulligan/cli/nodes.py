"""The flags that place one `mulligan run` or `mulligan resume` in a job of several nodes."""

import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from mulligan.cli import flags
from mulligan.cli.flags import option
from mulligan.errors import UsageError
from mulligan.host.memory import available_memory
from mulligan.job.settings import Cluster
from mulligan.launch import scheduler

_MOST_NODES = 16384
_SHORTEST_TIMEOUT = 2.0


@dataclass(frozen=True)
class NodeFlags:
    node_rank: Annotated[int | None, option("K", "This node's number, from 0. Spares come last.")] = None
    coordinator: Annotated[str | None, option("HOST:PORT", "Where node 0 listens for the others.")] = None
    secret_file: Annotated[
        Path | None,
        option("FILE", "The nodes' secret; by default $MULLIGAN_SECRET or ~/.config/mulligan/secret."),
    ] = None
    node_name: Annotated[str | None, option("NAME", "This node's name; by default its hostname.")] = None
    spare_nodes: Annotated[int | None, option("N", "How many more nodes wait to replace lost ones.")] = None
    node_timeout: Annotated[
        str | None, option("TIME", f"A node silent for so long is lost; by default {Cluster.timeout:g}s.")
    ] = None
    buddy_memory: Annotated[
        str | None, option("SIZE", "Memory for a buddy's checkpoint; by default a quarter of what is free.")
    ] = None
    nodes_per_relay: Annotated[
        int | None, option("N", f"Nodes that share a link to node 0; by default {Cluster.nodes_per_relay}.")
    ] = None

    def rank(self, scheduled: scheduler.Defaults) -> int | None:
        return scheduled.node_rank if self.node_rank is None else self.node_rank

    def new_cluster(self, nnodes: int | None, scheduled: scheduler.Defaults) -> Cluster | None:
        """None for a job of one node."""
        spares = self.spare_nodes or 0
        nodes = (scheduled.nnodes or 1) - spares * scheduled.counts_spares if nnodes is None else nnodes
        if (nodes, spares) != (1, 0):
            return self.apply(Cluster(nodes, rank=0, coordinator="", buddy_memory=sys.maxsize), scheduled)
        if self.node_rank or (self.coordinator and nnodes is None):
            raise UsageError("--node-rank and --coordinator are for a job of several nodes; add --nnodes")
        return None

    def apply(self, base: Cluster, scheduled: scheduler.Defaults) -> Cluster:
        """A flag outranks the scheduler, and that outranks `base`, whose buddy memory is an upper bound."""
        nodes, spares = base.nodes, base.spares if self.spare_nodes is None else self.spare_nodes
        flags.check_range("--spare-nodes", spares, 0)
        if not 1 <= nodes <= _MOST_NODES - spares:
            limits = f"1 or more, and {_MOST_NODES} at most with the spares"
            raise UsageError(f"--nnodes must be {limits}, not {nodes}")
        rank, address = self.rank(scheduled), self.coordinator or scheduled.coordinator or base.coordinator
        if rank is None or not address:
            missing = "--node-rank" if rank is None else "--coordinator"
            raise UsageError(f"a job of several nodes needs {missing} on each")
        if not 0 <= rank <= (last := nodes + spares - 1):
            raise UsageError(f"--node-rank must be from 0 to {last}, not {rank}; see --spare-nodes")
        _check_address(address)
        given = self.node_timeout
        timeout = base.timeout if given is None else flags.duration("--node-timeout", given)
        if timeout < _SHORTEST_TIMEOUT:
            raise UsageError(f"--node-timeout must be {_SHORTEST_TIMEOUT:g} seconds or more, not {timeout:g}")
        name = socket.gethostname() if self.node_name is None else self.node_name
        if not (name and name.isprintable() and len(name) <= 255):
            raise UsageError(f"--node-name must be 1 to 255 printable characters, not {name!r}")
        memory = min(available_memory() // 4 // scheduled.tasks_per_host, base.buddy_memory)
        if self.buddy_memory is not None:
            memory = flags.size("--buddy-memory", self.buddy_memory)
        per_relay = base.nodes_per_relay if self.nodes_per_relay is None else self.nodes_per_relay
        flags.check_range("--nodes-per-relay", per_relay, 0, _MOST_NODES)
        return Cluster(nodes, rank, address, name, spares, timeout, memory, base.is_resuming, per_relay)

    def take_secret(self, cluster: Cluster | None) -> bytes:
        """Also removes it from the environment, so that the command does not inherit it."""
        from mulligan.network import secret

        found = secret.load(self.secret_file) if cluster else b""
        os.environ.pop(secret.VARIABLE, None)
        return found


def _check_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    lacks_brackets = ":" in host and not (host.startswith("[") and host.endswith("]"))
    if not (host and flags.is_port(port) and int(port)) or lacks_brackets:
        raise UsageError(
            f"--coordinator must be HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535, not {address!r}"
        )
