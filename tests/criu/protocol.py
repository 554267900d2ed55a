"""The coordinator's part in checkpoints and moves, over keepers."""

import contextlib

from mulligan.protocol.routes import Endpoint, Route
from tests.criu.keeper import Keeper
from tests.harness.hosts import network


@contextlib.contextmanager
def keepers(found, folders, places):
    """One on each host that `places` numbers. The hosts have IPv6 too."""
    with network(max(places) + 1) as hosts, contextlib.ExitStack() as stack:
        for number, host in enumerate(hosts):
            host.address6 = f"fd77::{number + 1}"
            host.shell(f"ip address add {host.address6}/64 dev eth0 nodad")
        yield [
            stack.enter_context(contextlib.closing(Keeper(hosts[place], found, folders.mktemp("keeper"))))
            for place in places
        ]


def together(name, arguments):
    """From each keeper to its arguments, or just keepers. It ends with a barrier."""
    for keeper in arguments:
        keeper.begin(name, *(arguments[keeper] if isinstance(arguments, dict) else ()))
    return {keeper: keeper.finish() for keeper in arguments}


def pairs(surveys):
    """For each keeper, from its routes to the keepers at their other ends. None if one is unsettled."""
    owners = {route: keeper for keeper, survey in surveys.items() for route in survey.routes}
    if any(route.reverse() in owners for survey in surveys.values() for route in survey.unsettled):
        return None
    return {
        keeper: {route: owners[route.reverse()] for route in survey.routes if route.reverse() in owners}
        for keeper, survey in surveys.items()
    }


def stop(frozen, still=()):
    for _ in range(20):
        together("standstill", still)
        together("freeze", frozen)
        if paired := pairs(together("survey", [*frozen, *still])):
            return paired
        together("leave", [*frozen, *still])
    raise AssertionError("the connections never settled")


def new_routes(paired, moves):
    def moved(endpoint, keeper):
        host = moves.get(keeper, keeper).host
        return Endpoint(host.address6 if ":" in endpoint.host else host.address, endpoint.port)

    return {
        keeper: {
            route: Route(moved(route.source, keeper), moved(route.destination, peer))
            for route, peer in peers.items()
        }
        for keeper, peers in paired.items()
    }


def checkpoint(everyone, then="leave"):
    paired = stop(everyone)
    folders = together("save", everyone)
    together(then, everyone)
    return folders, paired


def restore(saved, moves):
    folders, paired = saved
    routes = new_routes(paired, moves)
    arguments = {moves.get(keeper, keeper): (folders[keeper], routes[keeper]) for keeper in folders}
    together("restore", arguments)
    together("leave", list(arguments))


def move(mover, target, *peers, meanwhile=lambda: None):
    routes = new_routes(stop([mover], peers), {mover: target})
    folder = mover.save()
    mover.kill()
    meanwhile()
    target.restore(folder, routes[mover])
    together("retarget", {peer: (routes[peer],) for peer in peers})
    target.leave()
    together("leave", peers)
