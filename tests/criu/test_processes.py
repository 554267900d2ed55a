"""Freezing, killing, pids, process groups and connections."""

import os
import shutil
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mulligan.criu import restore, tree
from mulligan.errors import CriuError
from mulligan.host import processes

FAMILY = """
    worker = subprocess.Popen(['cat'], stdin=-1, stdout=-1, bufsize=0, start_new_session=True)
    helper = subprocess.Popen(['sleep', '600'])
    zombie = subprocess.Popen(['sh', '-c', 'exit 3'])
    os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
    threading.Thread(target=threading.Event().wait, daemon=True).start()
"""
ECHO = "worker.stdin.write(b'x'); worker.stdout.read(1)"
CONNECTED = """
    server = socket.socket()
    server.bind(('127.0.0.1', 0))
    server.listen()
    client = socket.create_connection(server.getsockname())
    accepted, _ = server.accept()
"""
TALK = "client.send(b'x'); accepted.recv(1)"


def contents(folder):
    return {file.name: (file.lstat().st_mode, file.read_bytes()) for file in folder.iterdir()}


def status(pid, field):
    return Path(f"/proc/{pid}/status").read_text().split(f"\n{field}:")[1].split()[0]


def known_pids(job, restored):
    """As the tree sees them."""
    assert job.is_always_contained or restored.child == restored.root
    return {pid: tree.own_pid(now) for pid, now in restored.pids.items()}


def tracer(pid):
    return int(status(pid, "TracerPid"))


def test_a_dump_is_complete_while_frozen_and_restores_many_times(job):
    job.start().ask(FAMILY + "    count = 1")
    folder = job.new_folder()
    with job.dumping(folder) as frozen:
        assert status(job.root, "State") == "t"
        assert len(frozen.pids) == 4
        dumped = contents(folder)
        ignored = {pid: status(pid, "SigIgn") for pid in frozen.pids}
    assert {mode for mode, _ in dumped.values()} == {0o100600}
    for _ in range(2):
        assert job.ask("count += 1; count") == 2
        assert job.ask(ECHO) == b"x"
        assert job.ask("zombie.wait()") == 3
        job.crash()
        restored = job.restore(folder)
        assert known_pids(job, restored) == {pid: pid for pid in frozen.pids}
        root, helper = job.ask("os.getpid(), helper.pid")
        assert all(status(restored.pids[pid], "SigIgn") == ignored[pid] for pid in (root, helper))
        assert os.getpgid(restored.root) == os.getpgid(restored.pids[helper])
        assert os.getpgid(restored.child) == job.leader
    job.tell("worker.kill(); helper.kill(); worker.wait(); helper.wait(); os._exit(7)")
    assert job.wait() == 7
    assert contents(folder) == dumped


def test_a_killed_tree_runs_no_further_and_comes_straight_back(job):
    job.start().ask(FAMILY + CONNECTED)
    for _ in range(3):
        folder = job.new_folder()
        with job.dumping(folder) as frozen:
            job.tell("open('ran', 'w').close()")
            inner = {pid: tree.own_pid(pid) for pid in frozen.pids}
            frozen.kill()
        assert job.wait() == 128 + signal.SIGKILL
        assert known_pids(job, job.restore(folder)) == inner
        assert job.ask(TALK) == job.ask(ECHO) == b"x"
    assert not (job.folder / "ran").exists()


def test_an_exception_lets_a_dumped_tree_run_and_kills_a_restored_one(job):
    job.start().ask(FAMILY + "    unlinked = tempfile.TemporaryFile(dir='.')")
    folder = job.new_folder()
    with pytest.raises(KeyError), job.dumping(folder):
        raise KeyError
    assert job.ask(ECHO) == b"x"
    for taken in (True, False):
        before = {process.pid for process in processes.descendants()}
        with pytest.raises(KeyError), job.restoring(folder) as restored:
            assert (restored.child != restored.root) == (taken or job.is_always_contained)
            assert os.readlink(f"/proc/{restored.root}/fd/100").startswith("pipe:")
            job.tell("open('ran', 'w').close()")
            raise KeyError
        assert {process.pid for process in processes.descendants()} == before
        assert os.listdir(job.folder) == [folder.name]
        job.crash()


def test_taken_pids_give_a_namespace_that_can_be_dumped_again(job):
    log = job.keep(os.open(job.folder / "log", os.O_WRONLY | os.O_CREAT))
    _, terminal = job.keep(*os.openpty())
    first = job.start().root
    job.ask(FAMILY)
    folder = job.dump()
    original = job.child
    job.child = None
    try:
        for _ in range(2):
            restored = job.restore(folder, {1: log, 2: terminal})
            assert restored.root != first
            assert set(restored.pids.values()) == set(tree.members(restored.root))
            assert os.getpgid(restored.child) == job.leader
            assert job.ask("os.getpid(), int(os.readlink('/proc/self'))") == (first, first)
            job.dump()
            assert job.ask(ECHO) == b"x"
            folder = job.dump(kill=True)
    finally:
        job.child = original
        job.crash()
    assert known_pids(job, job.restore(folder))[restored.root] == first
    assert os.getpgid(job.child) == job.leader
    assert job.ask(ECHO) == b"x"


def test_a_pid_that_is_taken_after_the_check_gives_a_namespace_too(job, monkeypatch):
    folder = job.start().dump()
    job.step_aside()
    monkeypatch.setattr(restore, "_check_free", lambda *_: None)
    restored = job.restore(folder)
    assert restored.child != restored.root
    job.tell("os._exit(5)")
    assert job.wait() == 5


@pytest.mark.parametrize("taken", [False, True])
def test_a_signal_to_the_group_reaches_the_root(job, taken):
    job.start().ask("signal.signal(signal.SIGINT, lambda *_: os._exit(42)) and None")
    folder = job.dump()
    job.step_aside() if taken else job.crash()
    job.restore(folder)
    os.killpg(job.leader, signal.SIGINT)
    assert job.wait() == 42


@pytest.fixture
def socket_path():
    """A socket's path holds 107 bytes, which a test's own folder can exceed."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield f"{folder}/socket"


def test_a_listening_socket_gets_its_folder_back(job, socket_path):
    job.start().ask(f"server = socket.create_server({socket_path!r}, family=socket.AF_UNIX)")
    folder = job.dump(kill=True)
    shutil.rmtree(Path(socket_path).parent)
    job.restore(folder)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(socket_path)


def test_a_command_that_ends_at_once_is_no_failure(job):
    folder = job.start().dump()
    job.step_aside()
    with job.restoring(folder) as restored:
        job.child = restored.child
        job.tell("os._exit(9)")
    assert job.wait() == 9


def test_the_thread_that_restores_may_end(job):
    folder = job.start().dump(kill=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(job.restore, folder).result()
    assert job.ask("1 + 1") == 2 and processes.parent_of(job.child) == os.getpid()


def test_data_in_flight_survives(job):
    job.start().ask(CONNECTED)
    job.ask("""
        sent = {client: b'', accepted: b''}
        for end in sent:
            while select.select([], [end], [], 0)[1]:
                block = os.urandom(1 << 16)
                sent[end] += block[: end.send(block, socket.MSG_DONTWAIT)]
    """)
    for _ in range(2):
        job.restore(job.dump(kill=True))
    for receiver, sender in (("client", "accepted"), ("accepted", "client")):
        assert job.ask(f"{receiver}.recv(len(sent[{sender}]), socket.MSG_WAITALL) == sent[{sender}]")
        assert job.ask(f"{sender}.send(b'x'); {receiver}.recv(9)") == b"x"


def test_connections_to_the_world_come_back_closed(job, socket_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(socket_path, family=socket.AF_UNIX) as unix,
    ):
        job.start().ask(f"""
            tcp = socket.create_connection({tcp.getsockname()})
            unix = socket.socket(socket.AF_UNIX)
            unix.connect({socket_path!r})
        """)
        with tcp.accept()[0] as tcp_peer, unix.accept()[0] as unix_peer:
            folder = job.dump()
            job.ask("tcp.send(b'a'), unix.send(b'b')")
            assert tcp_peer.recv(1) + unix_peer.recv(1) == b"ab"
            job.crash()
            job.restore(folder)
            assert job.ask("tcp.recv(1), unix.recv(1)") == (b"", b"")
            job.restore(job.dump(kill=True))
            assert job.ask("tcp.recv(1), unix.recv(1)") == (b"", b"")


def test_a_port_that_is_in_use_is_named(job):
    port = job.start().ask("server = socket.create_server(('127.0.0.1', 0)); server.getsockname()[1]")
    with pytest.raises(CriuError, match=f"port {port}"):
        job.restore(job.dump())


def test_what_cannot_be_dumped_is_named_and_the_tree_runs_on(job):
    job.start().ask(CONNECTED + "    import ctypes; ring = ctypes.CDLL(None).syscall(425, 1, bytes(120))")
    folder = job.new_folder()
    with (
        pytest.raises(CriuError, match=rf"process {job.root} uses .*io_uring"),
        job.dumping(folder),
    ):
        pass
    assert job.ask(TALK) == b"x"
    assert not list(folder.iterdir())


def test_a_root_that_has_exited_is_an_error(job):
    job.start().tell("os._exit(0)")
    os.waitid(os.P_PID, job.root, os.WEXITED | os.WNOWAIT)
    with pytest.raises(CriuError, match="exited"):
        job.dump()


def test_the_tree_outlives_a_criu_that_is_killed_in_the_block(job):
    job.start().ask(CONNECTED)
    with job.dumping(job.new_folder()):
        os.kill(tracer(job.root), signal.SIGKILL)
        assert job.ask(TALK) == b"x"


def test_a_criu_that_is_killed_in_a_restore_leaves_no_process(job):
    job.start().ask(FAMILY + "    unlinked = tempfile.TemporaryFile(dir='.')")
    folder = job.dump(kill=True)
    with pytest.raises(CriuError), job.restoring(folder) as restored:
        os.kill(tracer(restored.root), signal.SIGKILL)
    assert not any(os.path.exists(f"/proc/{pid}") for pid in restored.pids.values())
    assert os.listdir(job.folder) == [folder.name]
