"""Mappings, connections and clocks, which CRIU saves by itself only for root."""

import os
import resource
import subprocess
import time
from pathlib import Path

import pytest

from mulligan.criu import restore, worker
from mulligan.criu.tcp import streams
from tests.criu.test_processes import CONNECTED
from tests.harness.ordinary_user import IS_ROOT, OTHER_GROUP

# Python's own mmap keeps a descriptor.
MAP = """
    import ctypes
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    def mapped(fd, pages, flags=mmap.MAP_SHARED, page=0):
        size, offset = ctypes.c_size_t(pages * 4096), ctypes.c_long(page * 4096)
        return (ctypes.c_char * size.value).from_address(libc.mmap(None, size, 3, flags, fd, offset))
"""


def again(job):
    """Twice, because what a restore has made must be fit for a dump too."""
    for _ in range(2):
        job.restore(job.dump(kill=True))


def test_a_mapping_stays_one_with_its_descriptor_and_takes_only_its_used_pages(job):
    job.start().ask(MAP)
    job.ask("""
        memory, file = libc.memfd_create(b'log', 0), tempfile.TemporaryFile(dir='.')
        views = {}
        for fd in (memory, file.fileno()):
            os.ftruncate(fd, 1 << 29)
            views[fd] = mapped(fd, 1 << 16, page=1)
            views[fd][:3] = b'old'
    """)
    again(job)
    job.ask("for view in views.values(): view[3:6] = b'new'")
    assert job.ask("[os.pread(fd, 6, 4096) for fd in views]") == [b"oldnew"] * 2
    assert job.ask("max(os.fstat(fd).st_blocks for fd in views)") < 8192


def test_mappings_without_a_name_or_a_descriptor_keep_their_bytes_and_stay_shared(job):
    job.start().ask(MAP)
    job.ask("""
        with tempfile.TemporaryFile(dir='.', buffering=0) as file:
            file.write(b'a' * 4096 + b'b' * 4096 + b'c')
            whole, part, clean, dirty = (
                mapped(file.fileno(), 4), mapped(file.fileno(), 1, page=1),
                *(mapped(file.fileno(), 3, mmap.MAP_PRIVATE) for _ in range(2)),
            )
        dirty[0] = b'd'
        anonymous = mapped(-1, 2, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)
        import multiprocessing
        ask, answer = multiprocessing.Semaphore(0), multiprocessing.get_context('spawn').Semaphore(0)
        if not os.fork():
            ask.acquire()
            anonymous[4096] = whole[4096] = b'!'
            answer.release()
            signal.pause()
    """)
    again(job)
    assert job.ask("ask.release(); answer.acquire(timeout=50)")
    assert job.ask("anonymous[4096] + part[:2] + clean[0] + clean[8192] + dirty[:2]") == b"!!bacda"
    job.ask("os.unlink('/dev/shm/sem.' + answer._semlock.name[1:])")


@pytest.mark.skipif(OTHER_GROUP not in os.getgroups(), reason="it takes a second group")
def test_a_removed_file_of_a_shared_folder_comes_back(job):
    (shared := job.folder / "shared").mkdir()
    os.chown(shared, -1, OTHER_GROUP)
    shared.chmod(0o2770)
    job.start().ask("file = tempfile.TemporaryFile(dir='shared', buffering=0); file.write(b'kept')")
    again(job)
    assert job.ask("os.pread(file.fileno(), 9, 0)") == b"kept" and not os.listdir(shared)


def test_a_connection_keeps_its_addresses_its_options_its_watchers_and_its_closed_half(job):
    job.start().ask(CONNECTED)
    describe = """
        [(end.getsockname(), end.getpeername(), os.get_blocking(end.fileno()),
          end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)) for end in (client, accepted)]
    """
    job.ask("""
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.setblocking(False)
        (epoll := select.epoll()).register(client, select.EPOLLIN)
        client.send(b'question')
        client.shutdown(socket.SHUT_WR)
    """)
    before = job.ask(describe)
    job.dump()
    assert job.ask("accepted.recv(1)") == b"q"
    job.restore(job.dump(kill=True))
    assert job.ask(describe) == before
    again(job)
    assert job.ask("accepted.recv(99), accepted.recv(99), epoll.poll(0)") == (b"uestion", b"", [])
    assert job.ask("accepted.send(b'answer'); len(epoll.poll(50)), client.recv(99)") == (1, b"answer")


def test_the_last_words_on_a_connection_can_still_be_read(job):
    """The longer ones do not fit the receiver's buffer, so they wait in a socket that nobody holds."""
    job.start().ask(CONNECTED)
    job.ask("""
        sent = {}
        for size in (7, 1 << 18):
            for ending in ('', 'end.shutdown(socket.SHUT_WR)', 'end.send(b"never read")' * (size == 7)):
                end, (peer, _) = socket.create_connection(server.getsockname()), server.accept()
                exec(ending)
                sent[end] = os.urandom(size)
                with peer:
                    peer.sendall(sent[end])
    """)
    again(job)
    assert job.ask("[end.makefile('rb').read() == words for end, words in sent.items()]") == [True] * 6


@pytest.mark.skipif(IS_ROOT, reason="root's CRIU inherits no connections")
def test_more_connections_than_criu_can_queue_or_than_we_may_open(job, monkeypatch):
    source, library = Path(__file__).with_name("small_buffers.c"), job.folder / "small_buffers.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    monkeypatch.setattr(worker, "_PRELOAD", f"{worker._PRELOAD}:{library}")
    monkeypatch.setattr(streams, "_QUEUED_SIZE", 1 << 30)
    job.start().ask(CONNECTED)
    job.ask("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        pairs = [(socket.create_connection(server.getsockname()), server.accept()[0]) for _ in range(600)]
        for number, (end, _) in enumerate(pairs):
            end.send(b'%d' % number)
    """)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    job.stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    job.restore(job.dump(kill=True))
    assert job.ask("[int(end.recv(9)) for _, end in pairs]") == list(range(600))
    assert job.ask("all(end.send(b'x') and peer.recv(9) == b'x' for peer, end in pairs)")


def test_the_clock_stands_still_between_a_dump_and_its_restore(job, monkeypatch):
    monkeypatch.setattr(restore, "_HARMLESS_JUMP_NS", 0)
    job.start()
    start, before = time.monotonic(), job.ask("time.monotonic()")
    for _ in range(2):
        folder = job.dump(kill=True)
        time.sleep(0.2)
        job.restore(folder)
    passed = job.ask("time.monotonic()") - before
    assert 0 < passed < time.monotonic() - start - 0.4
