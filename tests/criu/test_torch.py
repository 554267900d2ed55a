"""PyTorch's own processes, with the shim preloaded."""

import errno
import os
from pathlib import Path

import mulligan

PRELOAD = {"LD_PRELOAD": str(Path(mulligan.__file__).with_name("lib") / "libmulligan_shim.so")}


def test_the_shim_refuses_io_uring_and_passes_other_calls_on(job):
    number = {"x86_64": 9, "aarch64": 222}[os.uname().machine]  # mmap, which takes all six arguments.
    job.start(environment=PRELOAD).ask("""
        import ctypes
        syscall = ctypes.CDLL(None, use_errno=True).syscall
        syscall.restype = ctypes.c_long
        def call(*words): return syscall(*map(ctypes.c_long, words)), ctypes.get_errno()
        fd = os.memfd_create('pages')
        os.pwrite(fd, b'abc', mmap.PAGESIZE)
    """)
    assert job.ask("call(425, 1, 0)") == (-1, errno.ENOSYS)
    assert job.ask(f"call({number}, 0, 3, 1, 1, 999, 0)") == (-1, errno.EBADF)
    assert job.ask(f"ctypes.string_at(call({number}, 0, 3, 1, 1, fd, mmap.PAGESIZE)[0], 3)") == b"abc"


def test_a_store_a_process_group_and_a_data_loader_go_on(job):
    job.start(environment=PRELOAD).ask("""
        import torch, torch.distributed as dist
        store = dist.TCPStore('127.0.0.1', 0, 1, True)
        dist.init_process_group('gloo', store=store, rank=0, world_size=1)
        store.set('key', 'value')
        batches = iter(torch.utils.data.DataLoader(range(40), batch_size=2, num_workers=2))
        first = next(batches)
    """)
    job.restore(job.dump(kill=True))
    assert job.ask("torch.cat([first, *batches]).tolist()") == list(range(40))
    assert job.ask("dist.all_reduce(first); store.get('key')") == b"value"
