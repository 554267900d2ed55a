"""Amounts of host memory: how users write them, how we print them, and how much there is."""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
_PREFIXES = "KMGT"

_RESERVE = 512 * MIB  # for the job itself to grow into, until Mulligan has given some back
_SMALLEST_LOG_LIMIT = 64 * MIB
_STRICT_OVERCOMMIT = "2"

# Where each version of cgroups keeps the limit and the usage, and what its statistics' names begin with.
_CGROUP_V2 = ("", "memory.max", "memory.current", "")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CACHE = ("inactive_file", "active_file")


def parse_size(text: str) -> int:
    """Read `4096`, `64MiB`, `10Gi`, `2G` or `1.5GB` as bytes. Every unit is a power of 1024."""
    match = re.fullmatch(r"([0-9]{0,20}\.?[0-9]{1,20}) *(?:([KMGT])I?)?B?", text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 64MiB or 2G")
    number, prefix = match.groups()
    return math.ceil(Fraction(number) * (1 << 10 * (_PREFIXES.index(prefix) + 1) if prefix else 1))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{size} B"
    return f"{size / (1 << 10 * power):.1f}".removesuffix(".0") + f" {_PREFIXES[power - 1]}iB"


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process could still use without swapping or meeting a cgroup's limit."""
    figures = _figures(root / "proc/meminfo")
    free = figures.get("MemAvailable:", figures["MemFree:"]) * KIB
    policy = root / "proc/sys/vm/overcommit_memory"
    if policy.exists() and policy.read_text().strip() == _STRICT_OVERCOMMIT:
        free = min(free, (figures["CommitLimit:"] - figures["Committed_AS:"]) * KIB)
    return max(0, min([free, *_cgroup_headroom(root)]))


def spare_memory() -> int:
    """What logs and snapshots may still take. It is negative when they should give some back."""
    return available_memory() - _RESERVE


def log_limit(spare: int, held: int, logs: int) -> int:
    """The limit for each of a node's logs, which hold `held` bytes now: together, half of what is free."""
    return max((spare + held) // (2 * logs), _SMALLEST_LOG_LIMIT)


def _cgroup_headroom(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        for controller, limit_file, usage_file, prefix in (_CGROUP_V2, _CGROUP_V1):
            if controller not in controllers.split(","):
                continue
            # An ancestor's limit binds too, and a container sees its own group at the top.
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / controller / ancestor
                try:
                    limit = int((folder / limit_file).read_text())
                    usage = int((folder / usage_file).read_text())
                except (OSError, ValueError):  # Not mounted here, or "max".
                    continue
                stat = folder / "memory.stat"
                figures = _figures(stat) if stat.exists() else {}
                yield limit - usage + sum(figures.get(prefix + name, 0) for name in _CACHE)


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for line in path.read_text().splitlines() if (words := line.split())}
