"""The TCP connections between the nodes' processes, and where they lead after a move. No I/O."""

import ipaddress
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from mulligan.errors import CriuError, MulliganError
from mulligan.protocol.routes import Endpoint, Part, Route, Survey


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listening_host(coordinator: str) -> str:
    """All interfaces, since a host's own name often stands for loopback on that host alone."""
    host, _ = split_address(coordinator)
    return host if is_loopback(host) else ""


def pair(surveys: Sequence[Survey]) -> list[Part]:
    """Each node fills in its job folder and its addresses. Connections that leave the job are not kept."""
    token, known = os.urandom(8).hex(), {route for survey in surveys for route in survey.routes}
    parts = []
    for node_rank, survey in enumerate(surveys):
        inner = tuple(route for route in survey.routes if route.reverse() in known)
        for route in set(inner).intersection(survey.unsettled):
            raise CriuError(f"the connection {route} has data on its way")
        parts.append(Part(node_rank, len(surveys), token, Path(), (), inner, survey.listeners))
    return parts


def _routable(addresses: Iterable[str]) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    parsed = map(ipaddress.ip_address, addresses)
    return [address for address in parsed if not (address.is_loopback or address.is_link_local)]


def nearest(old: str, addresses: Collection[str]) -> str:
    """The address that is likeliest to be on the same network."""
    if old in addresses and not is_loopback(old):
        return old
    wanted = ipaddress.ip_address(old)
    if not (fitting := [address for address in _routable(addresses) if address.version == wanted.version]):
        raise MulliganError(f"the node has no IPv{wanted.version} address to take the place of {old}")
    return str(min(fitting, key=lambda address: int(address) ^ int(wanted)))


def reroute(parts: Sequence[Part], hosts: Sequence[Collection[str]]) -> list[dict[Route, Route]]:
    """`hosts` has the addresses of the host that each part is to run on."""
    node_ranks = {route: part.seat for part in parts for route in part.routes}

    def source_of(route: Route) -> Endpoint:
        own, other = hosts[node_ranks[route]], hosts[node_ranks[route.reverse()]]
        if is_loopback(route.source.host) and own == other:
            return route.source
        return Endpoint(nearest(route.source.host, own), route.source.port)

    return [
        {each: Route(source_of(each), source_of(each.reverse())) for each in part.routes} for part in parts
    ]


def redirects(part: Part, host: Collection[str]) -> Mapping[Endpoint, str]:
    """For a part that has moved: each address that its listeners have had leads to the new host."""
    olds = list(map(str, _routable(part.addresses)))
    if set(olds) <= set(host):
        return {}
    table: dict[Endpoint, str] = {}
    for old in olds:
        try:
            new = nearest(old, host)
        except MulliganError:
            continue
        table |= {Endpoint(old, each.port): new for each in part.listeners if not is_loopback(each.host)}
    return table
