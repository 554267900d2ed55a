"""The flags that place one `mulligan run` or `mulligan resume` in a job of several nodes."""

import math
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from mulligan.cli import flags
from mulligan.errors import UsageError
from mulligan.host.memory import available_memory
from mulligan.job.settings import DEFAULT_NODE_TIMEOUT, DEFAULT_NODES_PER_RELAY, Cluster
from mulligan.launch import scheduler

MOST_NODES = 16384
_SHORTEST_TIMEOUT = 2.0

Nodes = Annotated[int | None, typer.Option(metavar="N", help="How many nodes run the command.")]
NodeRank = Annotated[
    int | None, typer.Option(metavar="K", help="This node's number, from 0. Spares come last.")
]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where node 0 listens for the other nodes.")
]
SecretFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The nodes' secret; by default $MULLIGAN_SECRET or ~/.config/mulligan/secret."
    ),
]
NodeName = Annotated[
    str | None, typer.Option(metavar="NAME", help="This node's name; by default the host's.")
]
SpareNodes = Annotated[
    int | None, typer.Option(metavar="N", help="How many more nodes stand by, to replace any that fail.")
]
NodeTimeout = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        help=f"The silence after which a node is lost; by default {DEFAULT_NODE_TIMEOUT:g}.",
    ),
]
BuddyMemory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="Host memory for another node's checkpoint; by default a quarter of what is free.",
    ),
]
NodesPerRelay = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help=f"How many nodes share a connection to the coordinator; by default {DEFAULT_NODES_PER_RELAY}.",
    ),
]


@dataclass(frozen=True)
class NodeFlags:
    nnodes: int | None = None
    node_rank: int | None = None
    coordinator: str | None = None
    node_name: str | None = None
    spare_nodes: int | None = None
    node_timeout: float | None = None
    buddy_memory: str | None = None
    nodes_per_relay: int | None = None

    def rank(self, scheduled: scheduler.Defaults) -> int | None:
        return scheduled.node_rank if self.node_rank is None else self.node_rank

    def settle(self, scheduled: scheduler.Defaults, old: Cluster | None = None) -> Cluster | None:
        """None for a job of one node. `old` is from the checkpoint that is being resumed."""
        spares = (old.spares if old else 0) if self.spare_nodes is None else self.spare_nodes
        if spares < 0:
            raise UsageError(f"--spare-nodes must be 0 or more, not {spares}")
        nodes = old.nodes if old else self.nnodes
        if nodes is None:
            nodes = (scheduled.nnodes or 1) - spares * scheduled.counts_spares
        if not 1 <= nodes <= MOST_NODES - spares:
            raise UsageError(
                f"--nnodes must be 1 or more, and {MOST_NODES} at most with the spares, not {nodes}"
            )
        if nodes + spares == 1 and not old:
            if self.node_rank or (self.coordinator and self.nnodes is None):
                raise UsageError("--node-rank and --coordinator are for a job of several nodes; add --nnodes")
            return None
        rank, address = (
            self.rank(scheduled),
            self.coordinator or scheduled.coordinator or (old and old.coordinator),
        )
        if rank is None or not address:
            raise UsageError(
                f"a job of several nodes needs {'--node-rank' if rank is None else '--coordinator'} on each"
            )
        if not 0 <= rank < nodes + spares:
            raise UsageError(
                f"--node-rank must be from 0 to {nodes + spares - 1}, not {rank}; see --spare-nodes"
            )
        timeout = (
            (old.timeout if old else DEFAULT_NODE_TIMEOUT) if self.node_timeout is None else self.node_timeout
        )
        if not _SHORTEST_TIMEOUT <= timeout < math.inf:
            raise UsageError(f"--node-timeout must be {_SHORTEST_TIMEOUT:g} seconds or more, not {timeout:g}")
        name = socket.gethostname() if self.node_name is None else self.node_name
        if not (name and name.isprintable() and len(name) <= 255):
            raise UsageError(f"--node-name must be 1 to 255 printable characters, not {name!r}")
        memory = available_memory() // 4 // scheduled.tasks_per_host
        if self.buddy_memory is not None:
            memory = flags.size("--buddy-memory", self.buddy_memory)
        elif old:
            memory = min(memory, old.buddy_memory)
        rack = self.nodes_per_relay
        if rack is None:
            rack = old.nodes_per_relay if old else DEFAULT_NODES_PER_RELAY
        if not 0 <= rack <= MOST_NODES:
            raise UsageError(f"--nodes-per-relay must be from 0 to {MOST_NODES}, not {rack}")
        return Cluster(nodes, rank, _checked(address), name, spares, timeout, memory, old is not None, rack)


def take_secret(cluster: Cluster | None, path: Path | None) -> bytes:
    """The command does not inherit it."""
    from mulligan.network import secret

    found = secret.load(path) if cluster else b""
    os.environ.pop(secret.VARIABLE, None)
    return found


def _checked(address: str) -> str:
    host, _, port = address.rpartition(":")
    is_bare = ":" in host and not (host.startswith("[") and host.endswith("]"))
    if (
        not host
        or is_bare
        or not (port.isascii() and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16)
    ):
        raise UsageError(
            f"--coordinator must be HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535, not {address!r}"
        )
    return address
