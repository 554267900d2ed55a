"""Faults, sizes and times as users write them."""

import pytest

from mulligan import faults
from mulligan.cli import flags
from mulligan.errors import MulliganError
from mulligan.host import memory


@pytest.mark.parametrize("text", ["kill", "sticky:rank=1,step=5,phase=backward", "hang:rank=0,call=0"])
def test_fault_round_trips(text):
    assert str(faults.parse(text)) == text


def test_fault_fields_come_in_any_order():
    assert faults.parse("lost:call=3, step=2,rank=1") == faults.Fault("lost", 1, 2, None, 3)


def test_words_take_any_case():
    assert faults.parse("Kill:RANK=1,phase=Backward") == faults.parse("kill:rank=1,phase=backward")
    assert [flags.steps("--every", text) for text in ("AUTO", " Auto", "12 ")] == [None, None, 12]


def test_times():
    for seconds, texts in {
        0.25: ("250ms", ".25", "0.25 S", "2.5e-1"),
        300: ("300", "300.", "300s", "5m", "5min", "5 Minutes", " 5M "),
        5400: ("1.5h", "1h30m", "1 hour 30 mins"),
        604_800: ("7d", "7 days", "1w"),
    }.items():
        assert {flags.duration("--time", text) for text in texts} == {seconds}
    for text in ("", "-1", "nan", "inf", "5 months", "1h30", "m", "1:30"):
        with pytest.raises(MulliganError, match=r"--time: .* is not a time"):
            flags.duration("--time", text)


def test_a_size_that_has_lost_its_unit_is_refused():
    assert [flags.size("--room", text) for text in ("0", "10Gi", "10 gib", ".5G")] == [
        0,
        10 << 30,
        10 << 30,
        1 << 29,
    ]
    for text in ("64", "0.5", "512K"):
        with pytest.raises(MulliganError, match="--room must be 0 or at least 1 MiB"):
            flags.size("--room", text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "use one of sticky"),
        ("bitflip:phase=recovery", "only strike in a step"),
        ("kill:rnak=1", "did you mean 'rank'"),
        ("kill:phase=backwards", "did you mean 'backward'"),
        ("kill:1", "NAME=VALUE"),
        ("kill:step=1,step=2", "twice"),
        ("kill:step=-1", "whole number"),
        ("kill:call=9999999999", "whole number"),
        ("kill:phase=forward,call=1", "not both"),
    ],
)
def test_bad_fault_is_explained(text, message):
    with pytest.raises(MulliganError, match=message):
        faults.parse(text)


def test_sizes():
    assert [memory.parse_size(text) for text in ("0", "64MiB", "2g", "1.5 KB")] == [
        0,
        64 << 20,
        2 << 30,
        1536,
    ]
    assert [memory.format_size(size) for size in (0, 1536, 2 << 30)] == ["0 B", "1.5 KiB", "2 GiB"]
    for text in ("", "-1", "4X", "1e9"):
        with pytest.raises(ValueError, match="not a size"):
            memory.parse_size(text)


@pytest.mark.parametrize(
    ("membership", "files", "available"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/memory.current": "1"}, 1024_000),
        (
            "0::/a/b",
            {
                "a/memory.max": "900",
                "a/memory.current": "300",
                "a/memory.stat": "inactive_file 20\nactive_file 30",
            },
            650,
        ),
        ("4:memory:/a", {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "100"}, 800),
    ],
)
def test_available_memory_respects_cgroups(tmp_path, membership, files, available):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    contents |= {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 1000 kB\n", "proc/self/cgroup": membership}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available_memory(tmp_path) == available


@pytest.mark.parametrize(("policy", "available"), [("0", 1024_000), ("2", 102_400)])
def test_available_memory_respects_strict_overcommit(tmp_path, policy, available):
    (tmp_path / "proc/sys/vm").mkdir(parents=True)
    (tmp_path / "proc/sys/vm/overcommit_memory").write_text(f"{policy}\n")
    (tmp_path / "proc/meminfo").write_text("MemFree: 1000 kB\nCommitLimit: 700 kB\nCommitted_AS: 600 kB\n")
    assert memory.available_memory(tmp_path) == available
