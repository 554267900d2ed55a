"""Runs PyTorch's OpInfo samples on the GPU and on the CPU: `operator_samples.py RESULTS [ENTRY...]`.

A line of RESULTS is an entry, its verdict and a detail, and an entry's last line counts. Entries that are
there already are skipped, so a job that was stopped can be run again.
"""

import itertools
import json
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# Importing the table would otherwise start CUDA, and a process that has done so cannot fork.
with mock.patch("torch.cuda.is_available", return_value=False):
    from torch.testing._internal.common_methods_invocations import op_db

SAMPLES, CANDIDATES, CHUNK = 5, 40, 60
DTYPES = torch.float32, torch.int64, torch.complex64, torch.bfloat16
RESULTS = Path(sys.argv[1])


class Mismatch(Exception):
    """`kind` is "values" only if shapes and types agree."""

    def __init__(self, kind, detail):
        super().__init__(detail)
        self.kind = kind


def on_cpu(value):
    """With the same strides in a copy of the same storage, which some operators can see."""
    if isinstance(value, str | torch.device) and str(value).startswith("cuda"):
        return "cpu"
    if not torch.is_tensor(value):
        return value
    if value.layout != torch.strided or value.is_conj() or value.is_neg():
        copy = value.detach().to("cpu", copy=True)
    else:
        storage = value.untyped_storage().cpu() if value.is_cuda else value.untyped_storage().clone()
        copy = torch.empty(0, dtype=value.dtype)
        copy.set_(storage, value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(value.requires_grad)


def as_leaf(tensor):
    return tensor.detach().requires_grad_(tensor.requires_grad)


def is_size(value):
    return isinstance(value, torch.Size)


def dense(value):
    return value.to_dense() if torch.is_tensor(value) and value.layout != torch.strided else value


def evaluate(entry, sample, inputs):
    """The outputs, and then the gradients for a fixed random cotangent."""
    first, args, kwargs = inputs
    outputs = tree_leaves(sample.output_process_fn_grad(entry(first, *args, **kwargs)))
    outputs = list(map(dense, outputs))
    leaves, roots = (
        [value for value in values if torch.is_tensor(value) and value.requires_grad]
        for values in (tree_leaves(inputs), outputs)
    )
    if not leaves or not roots:
        return outputs
    dice = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(root.shape, generator=dice).to(root) for root in roots]
    return outputs + list(map(dense, torch.autograd.grad(roots, leaves, cotangents, allow_unused=True)))


def compare(found, expected):
    def outline(values):
        return [(value.shape, value.dtype) if torch.is_tensor(value) else type(value) for value in values]

    if outline(found) != outline(expected):
        raise Mismatch("shapes", f"{outline(found)} in place of {outline(expected)}")
    for ours, theirs in zip(found, expected, strict=True):
        if torch.is_tensor(ours) or isinstance(ours, int | float | complex):
            try:
                torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)
            except AssertionError as error:
                raise Mismatch("values", str(error)) from None


def samples_of(entry, dtype):
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cuda")
    samples = entry.sample_inputs("cuda", dtype, requires_grad=differentiable and dtype != torch.int64)
    candidates = [each for each in itertools.islice(samples, CANDIDATES) if not each.kwargs.get("dropout_p")]
    return candidates[:: -(-len(candidates) // SAMPLES) or 1]


def judge(entry):
    common = [each for each in DTYPES if all(entry.supports_dtype(each, kind) for kind in ("cpu", "cuda"))]
    compared, mismatches = 0, []
    for sample in samples_of(entry, common[0]) if common else ():
        inputs = tree_map_only(torch.Tensor, as_leaf, (sample.input, sample.args, sample.kwargs), is_size)
        copies = tree_map(on_cpu, inputs, is_leaf=is_size)
        try:
            expected = evaluate(entry, sample, copies)
        except Exception:  # the sample is not one that the CPU can judge
            continue
        found = [each.cpu() if torch.is_tensor(each) else each for each in evaluate(entry, sample, inputs)]
        torch.cuda.synchronize()
        compared += 1
        try:
            compare(found, expected)
        except Mismatch as mismatch:
            mismatches.append((mismatch.kind, str(mismatch)))
    return min(mismatches, default=("matches" if compared else "no sample", compared))


def record(entry, verdict, detail):
    with RESULTS.open("a") as file:
        print(json.dumps([entry.full_name, verdict, " ".join(str(detail).split())[:300]]), file=file)


def work(entries):
    for entry in entries:
        record(entry, "raises", "the process or the job ended")
        try:
            record(entry, *judge(entry))
        except Exception as error:
            record(entry, "raises", repr(error))
            return  # the error may be one that sticks to the process


def remaining():
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    done, wanted = {json.loads(line)[0] for line in lines}, sys.argv[2:]
    chosen = [entry for entry in op_db if not wanted or entry.full_name in wanted]
    return [entry for entry in chosen if entry.full_name not in done]


warnings.simplefilter("ignore")
while entries := remaining():
    if os.fork() == 0:
        work(entries[:CHUNK])
        os._exit(0)
    os.wait()
