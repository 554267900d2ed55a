"""Prints how long downloads take, and by how much one delays a read-back on another stream."""

import json
import sys
import time
from collections.abc import Callable

import torch

_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.int64
_REPEATS = 3


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    del result  # freeing it is no part of the download
    return seconds


def main() -> None:
    size, where = int(sys.argv[1]), sys.argv[2]
    data = torch.zeros(size, dtype=torch.uint8, device="cuda")
    host = torch.zeros(size, dtype=torch.uint8, pin_memory=where == "pinned")
    host.copy_(data)  # Mulligan pins a buffer at its first use, and the driver when it is allocated
    sources = [data.view(dtype) for dtype in _DTYPES for _ in range(_REPEATS)]
    report = {"existing": [_seconds(lambda: host.view(each.dtype).copy_(each)) for each in sources]}  # noqa: B023
    if where == "pinned":
        side, number, report["other"] = torch.Stream("cuda"), torch.zeros(1, device="cuda"), []

        def beside() -> float:
            with side:
                host.copy_(data, non_blocking=True)
            return number.add_(1).item()

        for _ in sources:
            report["other"].append(_seconds(beside))
            torch.cuda.synchronize()
    else:
        report["new"] = [_seconds(each.cpu) for each in sources[::_REPEATS]]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
