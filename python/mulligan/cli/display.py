"""Answers laid out for people. Everything is built as `Text`, so nothing a job says is read as markup."""

import json
import time
from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from mulligan.memory import format_size

Record = Mapping[str, Any]
_STYLES = {
    "running": "green",
    "recovering": "yellow",
    "queued": "dim",
    "peer": "green",
    "memory": "yellow",
    "none": "red",
    "recovered": "green",
    "stopped": "red",
    "silent": "red",
}
_UNLIMITED_WIDTH = 10_000


def show_statuses(statuses: Iterable[Record], in_place: bool) -> None:
    console = _console()
    if not in_place:
        for status in statuses:
            console.print(_status(status))
        return
    with Live(console=console, auto_refresh=False) as live:
        for status in statuses:
            live.update(_status(status), refresh=True)


def show_log(log: Record) -> None:
    # Lines rather than a table, which would take rich many seconds for 20,000 calls.
    console = _console()
    left_out = f"; {log['truncated']} earlier calls left out" if log["truncated"] else ""
    summary = (
        f"rank {log['rank']}, step {log['step']}: {len(log['calls'])} calls, "
        f"dispatched up to byte {log['dispatched']} of {log['logged']}{left_out}"
    )
    console.print(Text(summary), soft_wrap=True)
    columns = ("index", "step", "state", "thread", "device", "stream", "bytes", "name")
    widths = {name: max([len(name), *(len(str(call[name])) for call in log["calls"])]) for name in columns}
    console.print(
        Text("  ".join(name.ljust(widths[name]) for name in columns).rstrip(), "bold"), soft_wrap=True
    )
    for call in log["calls"]:
        cells = [str(call[name]).ljust(widths[name]) for name in columns]
        details = [call["kernel"], *(f"{name}={value}" for name, value in call["arguments"].items())]
        line = _printable("  ".join([*cells, " ".join(filter(None, details))]).rstrip())
        if console.is_terminal and call["state"] in _STYLES:
            console.print(Text(line, _STYLES[call["state"]]), soft_wrap=True)
        else:
            print(line)


def show_entries(entries: Iterable[Record]) -> None:
    console = _console()
    for entry in entries:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["time"]))
        fields = " ".join(
            f"{name}={json.dumps(value, ensure_ascii=False)}"
            for name, value in entry.items()
            if name not in ("event", "time")
        )
        line = Text.assemble((when, "dim"), "  ", _word(entry["event"]), "  ", _printable(fields))
        console.print(line, soft_wrap=True)


def _status(status: Record) -> Group:
    labels = {
        "recoveries": "recoveries",
        "checkpoint_step": "checkpoint at step",
        "steps": "steps",
        "exit_code": "exit code",
    }
    figures = "".join(
        f"  {label}: {status[name]}" for name, label in labels.items() if status.get(name) is not None
    )
    headline = Text.assemble(_word(status["state"]), _printable(figures))
    if (written := status.get("checkpoint_progress")) is not None:
        headline.append(f"  writing a checkpoint: {written:.0%}")
    if status.get("reason"):
        headline.append(f"\nstopped: {_printable(str(status['reason']))}")
    for node in status.get("nodes", ()):
        if node["state"] != "running":
            headline.append_text(Text.assemble(f"\n{_printable(node['name'])}: ", _word(node["state"])))
    if not status["ranks"]:
        return Group(headline)

    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    where = ("node",) if status.get("nodes") else ()
    for title in (
        "rank",
        "step",
        *where,
        "GPU",
        "trainer",
        "proxy",
        "calls",
        "round trips",
        "log",
        "snapshot",
    ):
        table.add_column(title, justify="right", overflow="fold")
    table.add_column("protection", overflow="fold")
    reasons = []
    for rank in status["ranks"]:
        names = ("rank", "step", *where, "gpu", "trainer_pid", "proxy_pid", "calls", "round_trips")
        cells = [
            *(rank[name] for name in names),
            format_size(rank["log_bytes"]),
            format_size(rank["snapshot_bytes"]),
        ]
        table.add_row(*(Text(_printable(str(cell))) for cell in cells), _word(rank["protection"]))
        if rank["protection_reason"]:
            reasons.append(Text(_printable(f"rank {rank['rank']}: {rank['protection_reason']}")))
        if rank.get("slowness"):
            reasons.append(
                Text(f"rank {rank['rank']}: a straggler, {rank['slowness']:.1f} times as slow", "yellow")
            )
    return Group(headline, table, *reasons)


def _word(word: str) -> Text:
    return Text(_printable(word), _STYLES.get(word, ""))


def _printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    return console
