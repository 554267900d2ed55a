"""Connections between the trees of different hosts."""

import time
from itertools import starmap

import pytest

from mulligan.criu.tcp.reconnect import redirect
from mulligan.errors import CriuError
from mulligan.protocol.routes import Endpoint, Route
from tests.criu.protocol import checkpoint, keepers, move, new_routes, pairs, restore, stop, together
from tests.criu.test_torch import PRELOAD
from tests.harness.tiers import variation

# Each end sends the numbers from 0 on, so a byte that is lost, repeated or out of place shows.
NUMBERS = """
    import array, collections
    sent, read = collections.Counter(), collections.Counter()
    def numbers(counter, end, count):
        counter[end] += count
        return array.array('I', range(counter[end] - count, counter[end])).tobytes()
    def send(count):
        for end in ends:
            end.sendall(numbers(sent, end, count))
    def receive(count):
        return all(end.recv(4 * count, socket.MSG_WAITALL) == numbers(read, end, count) for end in ends)
    def listen(host):
        family = socket.AF_INET6 if ':' in host else socket.AF_INET
        return socket.create_server((host, 0), family=family, dualstack_ipv6=host == '::')
"""
KEEP_ALIVE = """
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
            end.setsockopt(socket.IPPROTO_TCP, option, 1)
"""
OPTIONS = """[
    [end.getblocking(), end.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 6)[5] & 7]
    + [end.getsockopt(socket.SOL_TCP, name) for name in (socket.TCP_MAXSEG, socket.TCP_NODELAY)]
    + [end.getsockopt(socket.SOL_SOCKET, name) for name in (socket.SO_KEEPALIVE, socket.SO_REUSEADDR)]
    for end in ends
]"""


@pytest.fixture(scope="module")
def all_keepers(criu, tmp_path_factory):
    with keepers(criu, tmp_path_factory, [0, 1, 2, 0]) as made:
        yield made


@pytest.fixture
def trio(all_keepers):
    yield all_keepers[:3]
    together("reset", all_keepers)


def connect(server, client, environment=None, loopback=False):
    """Over IPv4, from IPv4 to a listener of both families, and over IPv6. Returns the ports."""
    together("start", dict.fromkeys((server, client), (environment,)))
    together("ask", dict.fromkeys((server, client), (NUMBERS,)))
    four, six = ("127.0.0.1", "::1") if loopback else (server.host.address, server.host.address6)
    server.ask(f"listeners = [listen(host) for host in {(four, '::', six)}]")
    ports = server.ask("[listener.getsockname()[1] for listener in listeners]")
    client.ask(f"addresses = {list(zip((four, four, six), ports, strict=True))}")
    connect_again(server, client)
    return ports


def connect_again(server, client):
    client.ask("ends = [socket.create_connection(address) for address in addresses]")
    server.ask("ends = [listener.accept()[0] for listener in listeners]")


def talk(*both, count=1000):
    together("ask", dict.fromkeys(both, (f"send({count})",)))
    assert all(together("ask", dict.fromkeys(both, (f"receive({count})",))).values())


def leave_unread(*both):
    together("ask", dict.fromkeys(both, ("send(5000)",)))


def segments(keeper, way):
    """Those on loopback count too, where CRIU tries out the kernel whenever it starts."""
    with open(f"/proc/{keeper.host.pid}/net/snmp") as file:
        names, values = (line.split() for line in file if line.startswith("Tcp:"))
    return int(values[names.index(f"{way}Segs")])


def test_trees_run_on_after_a_checkpoint_and_rewind_to_it(trio):
    a, b, _ = trio
    connect(a, b)
    leave_unread(a, b)
    saved = checkpoint([a, b])
    talk(a, b)
    together("crash", [a, b])
    restore(saved, {})
    talk(a, b)
    assert a.ask("receive(5000)") and b.ask("receive(5000)")


def test_a_rewind_is_not_disturbed_by_what_is_left_of_the_last_run(trio):
    a, b, _ = trio
    connect(a, b)
    folders, paired = checkpoint([a, b])
    routes = new_routes(paired, {})
    b.host.cut()
    a.ask("[end.send(b'lost') for end in ends]")
    a.crash()
    a.restore(folders[a], routes[a])
    b.host.mend()
    quiet = segments(a, "Out")
    b.ask("[end.send(b'from the last run') for end in ends]")
    b.crash()
    b.restore(folders[b], routes[b])
    assert segments(a, "Out") == quiet
    together("leave", [a, b])
    talk(a, b)


def test_trees_come_back_on_each_others_hosts(trio):
    a, b, _ = trio
    ports = connect(a, b)
    a.ask("inner = socket.create_connection(listeners[0].getsockname()), listeners[0].accept()[0]")
    leave_unread(a, b)
    restore(checkpoint([a, b], "kill"), {a: b, b: a})
    talk(a, b)
    assert b.ask("inner[0].send(b'x'); inner[1].recv(1)") == b"x"
    hosts = (b.host.address, b.host.address, b.host.address6)
    a.ask(f"addresses = {list(zip(hosts, ports, strict=True))}")
    connect_again(b, a)
    talk(a, b)


def test_trees_move_in_turn_while_the_other_waits_to_read(trio):
    a, b, c = trio
    connect(a, b)
    together("ask", dict.fromkeys((a, b), (KEEP_ALIVE,)))
    talk(a, b)
    options = together("ask", dict.fromkeys((a, b), (OPTIONS,)))
    b.ask("send(5000)")
    b.tell("receive(1000)")
    move(a, c, b)
    c.ask("send(6000)")
    assert b.answer()
    assert c.ask("receive(5000)")

    c.ask("epoll = select.epoll(); [epoll.register(end, select.EPOLLIN | select.EPOLLET) for end in ends]")
    c.tell("{events for _, events in epoll.poll()} == {select.EPOLLIN}")
    move(b, a, c)
    a.ask("send(1000)")
    assert c.answer()
    assert c.ask("receive(1000)")

    move(c, b, a)
    talk(a, b)
    assert a.ask("receive(5000)")
    assert (b.ask(OPTIONS), a.ask(OPTIONS)) == (options[a], options[b])


def test_a_move_that_fails_ends_on_the_old_host(trio):
    a, b, c = trio
    connect(a, b)
    leave_unread(a, b)
    paired = stop([a], [b])
    there, back = new_routes(paired, {a: c}), new_routes(paired, {})
    folder = a.save()
    a.kill()
    c.restore(folder, there[a])
    b.retarget(there[b])
    c.abandon()
    a.restore(folder, back[a])
    b.retarget(back[b])
    together("leave", [a, b])
    talk(a, b)


def test_a_survey_names_what_cannot_be_saved_yet(trio):
    a, b, _ = trio
    ports = connect(a, b)
    b.ask("waiting = socket.create_connection(addresses[0])")
    a.ask("ends[1].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)")
    b.ask("ends[1].setsockopt(socket.SOL_SOCKET, 32, 8 << 20)")  # SO_SNDBUFFORCE
    b.ask("ends[1].sendall(bytes(1 << 20))")
    waiting, full = (
        Route(*starmap(Endpoint, b.ask(f"{end}.getsockname(), {end}.getpeername()")))
        for end in ("waiting", "ends[1]")
    )
    folder = a.freeze()
    b.standstill()
    surveys = together("survey", [a, b])
    assert {route.reverse() for route in surveys[a].routes} == set(surveys[b].routes)
    assert (surveys[a].unsettled, surveys[b].unsettled) == ((waiting.reverse(),), (full,))
    assert set(surveys[a].listeners) == set(map(Endpoint, (a.host.address, "", a.host.address6), ports))
    assert pairs(surveys) is None
    with pytest.raises(CriuError, match="has not settled"):
        b.retarget({full: Route(full.source, Endpoint(b.host.address, ports[1]))})
    together("leave", [a, b])
    assert not list(folder.iterdir())
    a.ask("del ends[1]")
    b.ask("del ends[1]")
    talk(a, b)
    assert a.local_addresses() >= {"127.0.0.1", a.host.address, a.host.address6}
    assert b.host.address not in a.local_addresses()


def test_new_connections_follow_a_listener_that_has_moved(trio, tmp_path):
    a, b, c = trio
    ports = connect(a, b, PRELOAD | {"MULLIGAN_JOB_DIR": str(tmp_path)})
    move(a, c, b)
    old, new = ((each.host.address, each.host.address, each.host.address6) for each in (a, c))
    others = {Endpoint(a.host.address, port): b.host.address for port in range(1, 100)}
    chain = {Endpoint(c.host.address, ports[0]): b.host.address}
    redirect(tmp_path, others | dict(zip(map(Endpoint, old, ports), new, strict=True)) | chain)
    with pytest.raises(CriuError, match="host2"):
        redirect(tmp_path, {Endpoint(a.host.address, ports[0]): c.host.name})
    b.ask("addresses[1] = ('::ffff:' + addresses[1][0], addresses[1][1])")
    connect_again(c, b)
    talk(b, c)
    redirect(tmp_path, {})
    assert not list(tmp_path.iterdir())
    assert b.ask("import errno; socket.socket().connect_ex(addresses[0]) == errno.ECONNREFUSED")


@variation
def test_a_slow_move_outlasts_keepalives(trio):
    a, b, c = trio
    connect(a, b)
    together("ask", dict.fromkeys((a, b), (KEEP_ALIVE,)))
    move(a, c, b, meanwhile=lambda: time.sleep(3))
    talk(b, c)
    folders, paired = checkpoint([b, c], "kill")
    routes = new_routes(paired, {})
    b.restore(folders[b], routes[b])
    quiet = segments(b, "Out")
    time.sleep(3)
    c.restore(folders[c], routes[c])
    assert segments(b, "Out") == quiet
    together("leave", [b, c])
    talk(b, c)


@variation
def test_a_kill_tells_no_peer_and_the_tree_can_come_back_in_place(trio):
    a, b, _ = trio
    connect(a, b)
    leave_unread(a, b)
    routes = new_routes(stop([a], [b]), {})
    folder = a.save()
    quiet = segments(b, "In")
    a.kill()
    a.restore(folder, routes[a])
    assert segments(b, "In") == quiet
    together("leave", [a, b])
    talk(a, b)


@variation
def test_a_tree_can_be_killed_unsaved(trio):
    a, b, _ = trio
    connect(a, b)
    a.ask("threading.Thread(target=threading.Event().wait).start()")
    folder = a.freeze()
    a.kill()
    assert not list(folder.iterdir())
    assert b.ask("len(select.select(ends, [], [], 0.1)[0])") == 0


@variation
def test_half_closed_connections_stay_so(trio):
    a, b, c = trio
    connect(a, b)
    a.ask("send(1000); [end.shutdown(socket.SHUT_WR) for end in ends]")
    move(a, c, b)
    move(b, a, c)
    restore(checkpoint([a, c], "kill"), {})
    assert a.ask("receive(1000), [end.recv(1) for end in ends]") == (True, [b""] * 3)
    a.ask("send(1000); [end.close() for end in ends]")
    assert c.ask("receive(1000), [end.recv(1) for end in ends]") == (True, [b""] * 3)


@variation
@pytest.mark.parametrize("moves", [False, True])
def test_the_last_words_of_a_peer_that_has_closed_can_still_be_read(trio, moves):
    a, b, c = trio
    connect(a, b)
    b.ask("send(1000); [end.close() for end in ends]")
    a.ask("for end in ends: poll = select.poll(); poll.register(end, select.POLLRDHUP); poll.poll()")
    saved = checkpoint([a, b], "kill")
    home = c if moves else a
    restore(saved, {a: home})
    assert home.ask("receive(1000), [end.recv(1) for end in ends]") == (True, [b""] * 3)


@variation
def test_a_rewind_needs_no_kernel_that_can_destroy_sockets(criu, tmp_path_factory):
    with keepers(criu, tmp_path_factory, [0, 1]) as both:
        together("forbid_destroying", both)
        for first, second in (both, both[::-1]):
            connect(*both)
            saved = checkpoint(both)
            first.crash()  # Its ends are left in TIME_WAIT.
            second.crash()
            restore(saved, {})
            talk(*both)
            together("crash", both)


@variation
def test_megabytes_of_unread_data_survive_and_more_follow(trio):
    a, b, c = trio
    connect(a, b)
    for keeper in (a, b):
        keeper.ask("[end.setsockopt(socket.SOL_SOCKET, 33, 8 << 20) for end in ends]")  # SO_RCVBUFFORCE
    together("ask", dict.fromkeys((a, b), ("send(1 << 20)",)))
    move(a, c, b)
    for _ in range(10):
        talk(b, c, count=1 << 19)


@variation
def test_trees_that_met_on_loopback_part(trio, all_keepers):
    a, _, c = trio
    neighbour = all_keepers[3]
    connect(a, neighbour, loopback=True)
    folders, paired = checkpoint([a, neighbour], "kill")
    together("restore", {each: (folders[each], {route: route for route in paired[each]}) for each in folders})
    together("leave", [a, neighbour])
    leave_unread(a, neighbour)
    move(a, c, neighbour)
    talk(c, neighbour)
    assert neighbour.ask(f"socket.socket().connect_ex(({c.host.address!r}, addresses[0][1]))") == 0


@variation
def test_trees_in_pid_namespaces_move_and_stand_still(trio, all_keepers):
    a, b, c = trio
    connect(a, b)
    saved = checkpoint([a, b])
    restore(saved, {a: c, b: all_keepers[3]})
    together("crash", [a, b])
    move(c, b, all_keepers[3])
    talk(b, all_keepers[3])


@variation
def test_a_route_that_cannot_be_made_is_named_and_nothing_is_lost(trio):
    a, b, c = trio
    connect(a, b)
    leave_unread(a, b)
    paired = stop([a], [b])
    old = min(paired[b])
    with pytest.raises(CriuError, match=f"cannot make the connection from {c.host.address}"):
        b.retarget({old: Route(Endpoint(c.host.address, old.source.port), old.destination)})
    with pytest.raises(CriuError, match="has no connection"):
        b.retarget({old.reverse(): old})
    folder, routes = a.save(), new_routes(paired, {})[a]
    a.kill()
    with pytest.raises(CriuError, match="has no connection"):
        a.restore(folder, {old: old})
    with pytest.raises(CriuError, match="cannot make the connection"):
        c.restore(folder, routes)
    a.restore(folder, routes)
    together("leave", [a, b])
    talk(a, b)
