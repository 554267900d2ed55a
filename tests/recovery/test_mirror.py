"""The data path of a remote proxy, on one node: `MULLIGAN_MIRROR=1` sends every proxy through a mirror."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import ssl
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from mulligan._native import ffi, lib

from mulligan.agent import environment
from mulligan.agent.mirror import links
from mulligan.agent.mirror.forwarder import fields, home, process
from mulligan.agent.mirror.forwarder.results import Results
from mulligan.agent.mirror.forwarder.stream import Files, Kind, Piece, Stream, split
from mulligan.agent.mirror.guests import Guest, Guests
from mulligan.agent.mirror.home import Mirror, Mirrors
from mulligan.agent.trainer import memory_file, new_files
from mulligan.coordinator.steps.snapshot_policy import SnapshotPolicy
from mulligan.errors import MulliganError
from mulligan.host.memory import MIB
from mulligan.host.processes import is_stopped
from mulligan.job.machine import Machine
from mulligan.network import tls
from mulligan.network.credentials import Credentials
from mulligan.protocol import messages, mirroring, orders
from mulligan.protocol.gate import GateState
from mulligan.protocol.mirroring import File
from mulligan.protocol.points import Point, RecoveryPoints
from mulligan.protocol.pool import NO_FILE, Pool
from tests.harness.cluster import Cluster, wait_for
from tests.harness.descriptors import open_files
from tests.harness.tiers import variation


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mirror")


@pytest.fixture(scope="module")
def cluster(folder):
    files = f'-DHOLD="{folder}/hold"', f'-DHELD="{folder}/held"'
    source, library = Path(__file__).with_name("slow_pool.c"), str(folder / "slow_pool.so")
    subprocess.run(["cc", "-shared", "-fPIC", *files, source, "-o", library], check=True)
    with Cluster(gpus=2, environment={"MULLIGAN_MIRROR": "1", "LD_PRELOAD": library}) as cluster:
        yield cluster


def forwarders(cluster, side):
    agent = next(each["agent_pid"] for each in cluster.events() if each["event"] == "started")
    children = [
        pid for file in Path(f"/proc/{agent}/task").glob("*/children") for pid in file.read_text().split()
    ]
    return [int(pid) for pid in children if f"forwarder.{side}" in Path(f"/proc/{pid}/cmdline").read_text()]


def test_loans_and_snapshots_are_safe_at_home_when_the_host_is_lost(cluster):
    expected = cluster.clean("pinned_batches", ranks=1)  # it checks what it has uploaded
    run = cluster.start("pinned_batches", ranks=1, hold_after="step 4", faults=["sticky:step=6,call=2"])
    run.await_lines("step 4")
    (host,) = forwarders(cluster, "host")
    os.kill(host, signal.SIGSTOP)  # or it would notice, and end before all its files are empty
    wait_for(lambda: is_stopped(host), "the forwarder to stop")
    files = [each.open("r+b") for each in open_files(host, "mirror-(pool|store|catalog)")]
    assert files
    for file in files:  # nothing of the mirror is left to recover from
        with file:
            file.truncate(0)
    with contextlib.suppress(ProcessLookupError):  # its proxy may have died of that first
        os.kill(host, signal.SIGKILL)
    wait_for(lambda: run.events("recovered"), "the recovery")
    result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert [(each["fault"], each["source"]) for each in result.recoveries] == [
        ("kill", "memory"),
        ("sticky", "memory"),
    ]


def test_steps_go_on_while_a_snapshot_travels_and_it_counts_only_once_it_is_home(cluster, folder):
    """The validation of step 32 needs the next snapshot, so it waits."""
    run = cluster.start("plain", 36, hold_after="step 3 ")
    run.await_lines("step 3 ")
    (folder / "hold").touch()
    cluster.sabotage("corrected", 0)
    wait_for(lambda: run.events("warning"), "the warning, which brings a snapshot forward")
    with open(os.open(run.folder / "hold", os.O_RDWR)):
        run.await_lines("step 30 ")
        wait_for((folder / "held").exists, "the snapshot to be on its way")
        assert [run.rank(rank)["snapshot_step"] for rank in (0, 1)] == [2, 2]
        assert len(run.events("validated")) == 1
        (folder / "hold").unlink()
        result = run.wait()
    assert result.succeeded and not result.named("fault"), str(result)
    assert [each["result"] for each in result.named("validated")] == ["passed", "passed"], str(result)


@pytest.mark.parametrize("older", [None, Point(2 * MIB)])
def test_the_log_that_follows_a_snapshot_is_not_trimmed_while_that_travels(older):
    """The proxy has run on, and the log is nearly full. If two do not fit, there is no older one."""
    gate, sent = GateState(), []
    gate.admit(1, RecoveryPoints(older))
    gate.begin_saving([1])
    trainer = Mock(number=1, log_bytes=16 * MIB, points=gate.points[1], node=Mock(order=sent.append))
    trainer.validation.is_validating = False
    trainer.shared = SimpleNamespace(head=0, tail=12 * MIB, needed=12 * MIB, log_limit=16 * MIB)
    SnapshotPolicy(Mock(gate=gate, quiesce=Mock(holds=lambda _: False))).review([trainer], 0)
    assert sent == ([orders.Trim(1, older.position)] if older else [])


def test_a_kernel_that_reads_pinned_memory_runs_on_a_local_proxy(cluster):
    result = cluster.run("vendor_calls", "zero_copy", ranks=1)
    assert result.succeeded and result.lines == ["ok"], str(result)
    assert ["pinned host memory" in each["detail"] for each in result.named("fault")] == [True], str(result)


@variation
def test_large_read_backs_and_private_memory_come_home(cluster):
    faults = ["kill:rank=1,step=3,phase=collective", "sticky:step=5,phase=backward"]
    assert len(cluster.survives("large_downloads", faults=faults).recoveries) == 2


def test_every_field_of_the_channel_has_a_direction():
    """Decide in forwarder/fields.py which way a new one travels."""
    members = {
        name for name, _ in ffi.typeof("mg_channel").fields if not re.match(r"gap\d|largest_page", name)
    }
    groups = (fields.WAITS, fields.TO_HOST, fields.PARTS_TO_HOST, fields.COUNTERS, fields.TO_HOME)
    groups += fields.PARTS_TO_HOME, fields.CLAIMS, fields.CONSTANTS, fields.UNSENT
    assert sorted(name for group in groups for name in group) == sorted([*members, *fields.ERRORS])


def side():
    stores, pool = (memory_file("a"), memory_file("b")), Pool(memory_file("pool"), NO_FILE)
    return Files(messages.Start({}, *new_files(4 * MIB), stores, pool, NO_FILE, False, {}))


def test_what_announces_is_written_last_and_an_error_that_is_taken_is_cleared_on_the_other_side():
    host, at_home, ranges = side(), side(), fields.whole("served", "deferred_error", "call_status")
    host.shared.served, host.shared.deferred_error, at_home.shared.call_status = 3, 7, 9
    patches = host.fields.changes(ranges)
    at_home.fields.apply(patches + fields.patch_of("served", 1))
    assert (at_home.shared.served, at_home.shared.deferred_error, at_home.shared.call_status) == (3, 7, 9)
    assert host.fields.changes(ranges) == at_home.fields.changes(ranges[:2]) == b""
    at_home.shared.deferred_error = 0
    host.fields.apply(at_home.fields.changes(ranges[:2]))
    assert (host.shared.served, host.shared.deferred_error) == (3, 0)


class Forwarding:
    """A host's `Results`, whose items take effect at home one by one. The log is only a list of records."""

    def __init__(self, monkeypatch):
        self.host, self.home, self.records = side(), side(), {}
        self.after_item = lambda: None
        monkeypatch.setattr(process.Finder, "between", lambda _, start, end: self.between(start, end))
        self.results = Results(self.host, self, is_replacement=False)

    def between(self, start, end):
        return [(position, record) for position, record in self.records.items() if start <= position < end]

    def dispatch(self, kind, **members):
        position, size = self.host.shared.reached, ffi.sizeof(f"mg_{kind}")
        call = ffi.cast(f"mg_{kind} *", self.host.log + position)
        call.record.op, call.record.size = getattr(lib, f"MG_OP_{kind}"), size
        for name, value in members.items():
            setattr(call if hasattr(call, name) else call.record, name, value)
        self.records[position], self.host.shared.reached = ffi.cast("mg_record *", call), position + size
        return position + size

    def patch(self, patches, file=File.CHANNEL):
        for at in reversed(range(0, len(patches), 16)):
            base = self.home.log if file == File.LOG else ffi.cast("char *", self.home.shared)
            fields.apply(base, patches[at : at + 16])
            self.after_item()

    def copy(self, piece):
        os.pwrite(self.home.numbers[piece.file], self.host.read(piece), piece.offset)

    def put(self, *item):
        pass


def test_a_stream_that_has_waited_for_a_read_back_is_never_seen_to_finish_before_it(monkeypatch):
    """The proxy finishes both streams while the forwarder is between their counters, time after time."""
    forwarding, tickets = Forwarding(monkeypatch), []
    host, at_home, turns = forwarding.host, forwarding.home, iter(range(1, 20))

    def changes(ranges):
        if ranges is not forwarding.results._done:
            return host.fields.changes(ranges)
        first = host.fields.changes(fields.items("done", 0, 32))
        if turn := next(turns, None):
            os.pwrite(host.numbers[File.PINNED], b"x", turn - 1)
            host.shared.done[0] = forwarding.dispatch("download", pinned_offset=turn - 1, bytes=1)
            host.shared.done[32] = forwarding.dispatch("event_record", stream=32)
            tickets.append((host.shared.done[0], host.shared.done[32]))
        return first + host.fields.changes(fields.items("done", 32, 33))

    def check():
        seen = [download for download, event in tickets if event <= at_home.shared.done[32]]
        assert at_home.read(Piece(File.PINNED, 0, len(seen))) == b"x" * len(seen)
        assert at_home.shared.done[0] >= max(seen, default=0)

    forwarding.results._changes, forwarding.after_item = changes, check
    forwarding.results.send()
    assert at_home.shared.done[32]


def test_a_call_counts_as_rejected_at_home_only_once_its_error_is_there(monkeypatch):
    """Otherwise, if the link is cut in between, a replay skips the call and the script is never told."""
    forwarding, states = Forwarding(monkeypatch), set()
    forwarding.host.shared.deferred_error = 1
    forwarding.dispatch("event_record", checksum=1)
    record, shared = ffi.cast("mg_record *", forwarding.home.log), forwarding.home.shared
    forwarding.after_item = lambda: states.add((shared.deferred_error, record.checksum))
    forwarding.results.send()
    assert states == {(1, 0), (1, 1)}


@pytest.fixture
def listening():
    """A forwarder that waits for its three connections."""
    keys, accepted = Credentials(b"one secret", "test").keys, {}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        order, address = mirroring.Forward(keys, b"token", os.dup(listener.fileno())), listener.getsockname()
    thread = threading.Thread(target=lambda: accepted.update(home._accept(order)), daemon=True)
    thread.start()

    def connect(greeting, keys=keys):
        connection = tls.secure(socket.create_connection(address), tls.context(keys, is_server=False))
        connection.sendall(greeting)
        return connection

    def finish():
        connections = [connect(b"token" + role) for role in (b"d", b"u", b"b")]
        thread.join()
        return connections[0], accepted[b"d"]

    return SimpleNamespace(connect=connect, finish=finish, keys=keys)


def test_only_the_jobs_own_host_is_listened_to(listening):
    other = Credentials(b"another secret", "test").keys
    with pytest.raises((ssl.SSLError, ConnectionError)):
        listening.connect(b"tokend", other._replace(root=listening.keys.root)).recv(1)
    late = listening.connect(b"otherd")
    ours, theirs = listening.finish()
    assert theirs.getpeername() == ours.getsockname() != late.getsockname()


def test_a_mirror_is_compared_and_only_what_differs_is_sent(listening):
    (ours, theirs), source, mirror, data = listening.finish(), side(), side(), os.urandom(4 * MIB)
    os.pwrite(source.numbers[File.POOL], data, 0)
    os.pwrite(mirror.numbers[File.POOL], data[: 3 * MIB], 0)
    os.pwrite(mirror.numbers[File.POOL], bytes([data[MIB + 5] ^ 1]), MIB + 5)

    def serve():
        with pytest.raises(EOFError):
            Stream(theirs, mirror).serve(lambda kind, data: None)

    (thread := threading.Thread(target=serve)).start()
    stream = Stream(ours, source)
    assert stream.fill(split(File.POOL, 0, len(data)), lambda: True) == (2 * MIB, 2 * MIB)
    assert mirror.read(Piece(File.POOL, 0, len(data))) == data
    stream.put(Kind.WRITE, b"no disk to spill to", File.SPILL)
    assert "--snapshot-memory" in (stream.sync(), stream.check())[1] and not stream.check()
    ours.close()
    thread.join()


def test_a_guest_has_its_hosts_gpu_and_network_settings(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "host0")
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    trainer = {"NCCL_SOCKET_IFNAME": "home0", "NCCL_HOSTID": "home", "NCCL_ALGO": "Ring"}
    found = environment.for_guest(trainer, [1, 0], Machine(("GPU-a", "GPU-b")), 0, is_sharing=False)
    assert {name: value for name, value in found.items() if name.startswith(("NCCL_", "CUDA_"))} == {
        "NCCL_SOCKET_IFNAME": "host0",
        "NCCL_ALGO": "Ring",
        "CUDA_VISIBLE_DEVICES": "GPU-b,GPU-a",
    }


@pytest.mark.parametrize(
    "content", [b"b" + bytes(MIB), b"a" + bytes(MIB - 1) + b"b", b"a" + bytes(MIB + 1), None], ids=range(4)
)
def test_a_host_with_another_build_of_a_library_is_refused(tmp_path, content):
    gpus = SimpleNamespace(examine=lambda: asyncio.sleep(0), healthy=lambda: [0])
    allocator = SimpleNamespace(find_like=lambda *_: 0)
    guests = Guests(Machine(("GPU-a",)), gpus, allocator, None, print)
    guest = Guest(guests, link := SimpleNamespace(), mirroring.Open("rank 0", False, MIB))
    (path := tmp_path / "lib.so").write_bytes(b"a" + bytes(MIB))
    libraries = {"lib.so": mirroring.Library(str(path), links.digest_of(str(path)))}
    question = mirroring.Reserve(None, 0, False, "", 0, None, ("lib.so",), libraries, 0)
    assert asyncio.run(link.on_question(question)) == mirroring.Reserved(0, "GPU-a")
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(MulliganError, match=re.escape(str(path))):
        asyncio.run(link.on_question(question))
    guest.files.close()


@pytest.mark.parametrize("ending", ["the host answers", "the proxy is cut off"])
def test_a_node_answers_a_freeze_only_once_its_remote_proxy_can_deliver_nothing(ending):
    async def settle():
        for _ in range(20):
            await asyncio.sleep(0)

    async def freeze():
        mirrors, answered = Mirrors(Machine(("GPU-a",)), None, print), []
        answer, proxy = asyncio.Future(), SimpleNamespace(is_silent=asyncio.Event())
        mirror = SimpleNamespace(_link=SimpleNamespace(ask=lambda _: answer), _mirrors=mirrors)
        Mirror.freeze(mirror, proxy, 1)
        mirrors.after_freezes(lambda: answered.append(True))
        if ending == "the proxy is cut off":  # a broken link alone proves nothing
            answer.set_exception(MulliganError("the link has closed"))
        await settle()
        assert not answered
        proxy.is_silent.set() if answer.done() else answer.set_result(None)
        await settle()
        assert answered == [True]

    asyncio.run(freeze())
