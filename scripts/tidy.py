"""Runs clang-tidy on every C source, in parallel, with the flags that it is built with."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import build_fuzzer
import build_native
import build_simulator

CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")


def tidy(source: Path, flags: list[str]) -> bool:
    # The flags are for gcc, some of whose warnings clang does not know.
    command = [str(CLANG_TIDY), "--quiet", str(source), "--", *flags, "-Wno-unknown-warning-option"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode != 0:
        sys.stdout.write(result.stdout)
    return result.returncode == 0


def main() -> int:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = [
            pool.submit(tidy, source, flags)
            for sources, flags in (
                ([*build_native.SOURCES, build_fuzzer.SOURCE], build_native.flags()),
                (build_simulator.SOURCES, build_simulator.flags()),
            )
            for source in sources
        ]
    return 0 if all(result.result() for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
