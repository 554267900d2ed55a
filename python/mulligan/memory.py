"""Amounts of host memory: how users write them, how we print them, and how much there is."""

import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
_PREFIXES = "KMGT"

# Where each version of cgroups keeps the limit, the usage, and the part of the usage that is only cache.
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def parse_size(text: str) -> int:
    """Read `4096`, `64MiB`, `2G` or `1.5GB` as bytes. Every unit is a power of 1024."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([KMGT])(?:I?B)?|B)?", text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 64MiB or 2G")
    number, prefix = match.groups()
    return int(Fraction(number) * (1 << 10 * (_PREFIXES.index(prefix) + 1) if prefix else 1))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{size} B"
    return f"{size / (1 << 10 * power):.1f}".removesuffix(".0") + f" {_PREFIXES[power - 1]}iB"


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process could still use without swapping or meeting a cgroup's limit."""
    figures = _figures(root / "proc/meminfo")
    free = figures.get("MemAvailable:", figures["MemFree:"]) * KIB
    return max(0, min([free, *_cgroup_headroom(root)]))


def _cgroup_headroom(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        for controller, limit_file, usage_file, cache_key in (_CGROUP_V2, _CGROUP_V1):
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
                yield limit - usage + (_figures(stat).get(cache_key, 0) if stat.exists() else 0)


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for line in path.read_text().splitlines() if (words := line.split())}
