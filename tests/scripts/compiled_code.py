"""Kernels that are not PyTorch's own: `compiled_code.py CASE [ARGUMENT]`."""

import ctypes
import sys

import torch
import training as t
import triton
import triton.language as tl


@triton.jit
def sim_traced_scale(values, count, factor, offset, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    tl.store(values + places, tl.load(values + places, inside) * factor + offset, inside)


def with_triton():
    values = torch.ones(100, device=t.DEVICE)
    for _ in range(3):
        sim_traced_scale[(4,)](values, 99, 0.5, 1 << 33, BLOCK=32, num_warps=2, launch_cooperative_grid=True)
        t.say("values", values.data_ptr(), *values[-2:].tolist())


def with_nvcc():
    values, extension = torch.ones(4, device=t.DEVICE), ctypes.CDLL(sys.argv[2])
    assert extension.set_step(5) == 0
    for _ in range(3):
        assert extension.launch(ctypes.c_void_p(values.data_ptr())) == 0
        t.say("counter", values.data_ptr(), extension.read_counter())


def with_torch_compile():
    t.start()
    model = t.parallel(t.network(torch.nn.LayerNorm(32)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    compiled = torch.compile(model, mode=sys.argv[2])
    for step in range(t.STEPS):
        t.report(step, t.update(compiled, optimizer))
    t.finish(model, optimizer)


globals()[sys.argv[1]]()
