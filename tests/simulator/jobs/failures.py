"""Makes each mistake in a forked process, since each ends its context, and prints what the script saw."""

import json
import os
import tempfile

import torch
import torch.nn.functional as F


def index_out_of_range():
    F.embedding(torch.tensor([5], device="cuda"), torch.ones(3, 2, device="cuda"))


def target_out_of_range():
    F.nll_loss(torch.ones(1, 3, device="cuda"), torch.tensor([7], device="cuda"))


def failed_assert():
    torch._assert_async(torch.zeros((), device="cuda"))


def freed_memory():
    tensor = torch.ones(8, device="cuda")
    torch.cuda.caching_allocator_delete(tensor.data_ptr())
    torch.cuda.empty_cache()
    tensor.add_(1)
    return tensor


def operator_without_a_cpu_kernel():
    torch._fused_dropout(torch.ones(8, device="cuda"), 0.5)


def kernel_outside_any_operator():
    torch.cuda._sleep(1)


def blocking_launch():
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    index_out_of_range()
    raise RuntimeError("the launch returned")


for mistake in (
    blocking_launch,
    index_out_of_range,
    target_out_of_range,
    failed_assert,
    freed_memory,
    operator_without_a_cpu_kernel,
    kernel_outside_any_operator,
):
    if os.fork():
        os.wait()
        continue
    with tempfile.TemporaryFile("w+") as errors:
        os.dup2(errors.fileno(), 2)
        seen = ""
        try:
            kept = mistake()
            torch.cuda.synchronize()
        except RuntimeError as error:
            seen = str(error)
        errors.seek(0)
        print(json.dumps([mistake.__name__, [seen, errors.read()]]), flush=True)
    os._exit(0)
