"""Lengths of time: how users write them, and how we print them."""

import re

_UNITS = {"d": 86400.0, "h": 3600.0, "min": 60.0, "s": 1.0, "ms": 0.001}


def parse_duration(text: str) -> float:
    """Read `90`, `250ms`, `1.5 h` or `30min` as seconds."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,12})?) *(d|h|min|s|ms)?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a time; write it like 250ms, 90s, 30min, 12h or 7d")
    return float(match[1]) * _UNITS[match[2] or "s"]


def format_duration(seconds: float) -> str:
    unit = next((unit for unit, length in _UNITS.items() if seconds >= 2 * length), "ms")
    count = seconds / _UNITS[unit]
    return f"{count:,.0f} {unit}" if count >= 100 else f"{count:.3g} {unit}"
