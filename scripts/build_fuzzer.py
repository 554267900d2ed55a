"""Builds the dispatch loop and its fuzzer under the sanitizers. build_native.py must have run."""

import subprocess
import sys

from build_native import COMPILER, NATIVE, ROOT, WORK, flags

SOURCE = ROOT / "tests/soak/fuzz_records.c"

if __name__ == "__main__":
    sources = [SOURCE, *NATIVE.glob("dispatch/*.c"), WORK / "proxy_calls.c", WORK / "proxy_math.c"]
    options = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]
    libraries = ["-lm", "-ldl", "-lpthread"]
    sys.exit(
        subprocess.call([*COMPILER, *flags(), *options, *map(str, sources), *libraries, "-o", sys.argv[1]])
    )
