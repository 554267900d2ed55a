"""`status`, `log`, `events` and `inject`, over a real socket."""

import asyncio
import io
import json
import socket
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from rich.console import Console

from mulligan import job_folder
from mulligan.cli import display, observe
from mulligan.errors import MulliganError
from mulligan.faults import Fault
from mulligan.job.journal import Journal
from mulligan.rpc.client import Client, JobElsewhere
from mulligan.rpc.service import Service

from .conftest import TIMEOUT


def test_status_and_log_of_a_job_in_a_very_long_path(node):
    node.job_dir = node.folder / ("long" * 50)
    node.start_job()

    status = json.loads(node.call("status", "--json").stdout)
    assert (status["state"], status["recoveries"]) == ("running", 0)
    (rank,) = status["ranks"]
    assert (rank["rank"], rank["calls"], rank["snapshot_step"]) == (0, 2**40, None)
    assert "rank 0: [/bold] no peer\\x1b[2J" in node.call("status").stdout

    log = json.loads(node.call("log", "--rank", 0, "--all", "--json").stdout)
    assert [call["index"] for call in log["calls"]] == list(range(20_000))
    assert (log["dispatched"], log["logged"]) == (0, 128)
    assert node.call("log", "--rank", 0).stdout.count(f"cudaLaunchKernel  [/red]{'k' * 300} z=1 a=2\n") == 2
    assert node.call("log", "--rank", 5).stderr == "mulligan: there is no rank 5\n"


def test_closed_pipes_are_quiet(node):
    node.start_job()
    for arguments in (["log", "--rank", 0, "--all"], ["status", "--watch"], ["log", "--rank", 0, "--json"]):
        reader = node.start(*arguments)
        reader.stdout.close()
        assert reader.stderr.read() == ""


def test_inject_needs_permission(node):
    node.start_job()
    result = node.call("inject", "kill")
    assert result.returncode == 1 and "--allow-inject" in result.stderr
    assert "injected" not in node.entries()


def test_service_checks_faults_itself(node):
    node.start_job(flags=["--allow-inject"])
    client = Client(job_folder.find(node.job_dir))
    for fault, message in [(Fault("kill", step=-1), "whole number"), (Fault("kill", rank=3), "no rank 3")]:
        with pytest.raises(MulliganError, match=message):
            client.inject(fault)
    client.inject(Fault("kill", rank=0, call=0))
    assert list(client.events())[-1]["fault"] == "kill:rank=0,call=0"


def test_followers_see_the_job_to_its_end(node):
    job = node.start_job(flags=["--allow-inject"])
    follower, watcher = node.start("events", "--follow", "--json"), node.start("status", "--watch", "--json")
    assert json.loads(watcher.stdout.readline())["state"] == "running"
    lines = [follower.stdout.readline(), follower.stdout.readline()]
    assert node.call("inject", "sticky:phase=forward").returncode == 0
    lines.append(follower.stdout.readline())
    assert json.loads(lines[-1])["fault"] == "sticky:phase=forward"

    assert job.communicate(timeout=TIMEOUT) == ("", "")
    followed = "".join(lines) + follower.stdout.read()
    assert followed == (node.job_dir / "journal.jsonl").read_text() == node.call("events", "--json").stdout
    last = json.loads(watcher.stdout.readlines()[-1])
    assert (last["state"], last["exit_code"]) == ("finished", 0)
    assert follower.wait(TIMEOUT) == watcher.wait(TIMEOUT) == 0
    assert "finished: rank 0, steps 3, exit code 0" in node.call("events").stdout
    assert "has finished" in node.call("log", "--rank", 0).stderr


def test_events_are_worded_for_people(capsys):
    recovered = {"ranks": [0, 1, 2, 5], "step": 7, "fault": "kill", "exact": True, "reason": "a\x1b[2Jb"}
    recovered |= {"seconds": 2.25, "phases": {"restart": 0.5}, "helpers": [], "new_bytes": 3 << 30}
    stalled = {"ranks": [1], "waiting": [0], "stacks": [{"pids": [4, 5], "stack": "one\n  two"}]}
    damaged = {"ranks": "x", "seconds": -1, "bytes": -1, "stacks": [1], "phases": {"a": None}}
    entries = {"recovered": recovered, "host_stall": stalled, "damaged": damaged}
    display.show_entries({"event": name, "time": 0, **fields} for name, fields in entries.items())
    day, *lines = capsys.readouterr().out.splitlines()
    assert day[:3] in ("196", "197") and [line[10:] for line in lines[:-1]] == [
        "recovered: kill, ranks 0-2, 5, step 7, exact: yes, 2.25 s, phases (restart 500 ms), new 3 GiB",
        "reason: a\\x1b[2Jb",
        "host_stall: rank 1, waiting rank 0",
        "pids 4 5",
        "  one",
        "    two",
    ]
    assert lines[-1][10:].startswith("damaged: ")


def large_status(count):
    rank = {
        "step": 123_456,
        "gpu": 0,
        "gpu_uuid": "GPU-" + "a" * 36,
        "trainer_pid": 10**6,
        "proxy_pid": 10**6,
    }
    rank |= {"calls": 10**9, "round_trips": 10**5, "log_bytes": 2**30, "snapshot_bytes": 2**35}
    rank |= {"protection": "memory", "protection_reason": "no other rank holds the same weights"}
    ranks = [rank | {"rank": n, "node": f"gpu-{n // 8:04}.cluster.example"} for n in range(count)]
    ranks[-1]["slowness"] = 3.0
    nodes = [{"name": "extra", "state": "spare"}, {"name": "gone", "state": "silent"}]
    return {"state": "running", "recoveries": 0, "ranks": ranks, "nodes": nodes}


@pytest.mark.parametrize("count", [2, 19, 4096])
def test_a_watched_job_fits_the_terminal_and_shows_its_trouble(count, monkeypatch):
    screen = Console(file=io.StringIO(), width=80, height=24, force_terminal=True, color_system=None)
    monkeypatch.setattr(display, "_console", lambda: screen)
    display.show_statuses([large_status(count)], in_place=True)
    lines = screen.file.getvalue().rpartition("\x1b[2K")[2].removesuffix("\x1b[?25h").splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80
    assert lines[1:3] == ["gone: silent", "extra: spare"] and "straggler" in lines[3]
    assert lines[4] == f"ranks 0-{count - 1}: no other rank holds the same weights"
    rows = [line.split() for line in lines[6:] if line.endswith(" memory")]
    assert rows[-1][:3] == [str(count - 1), "123456", f"gpu-{(count - 1) // 8:04}.cluster.example"]
    assert len(rows) == count or f"and {count - len(rows):,} more ranks" in lines[-1]


def test_the_client_takes_the_status_of_a_huge_job(tmp_path):
    async def ask():
        status = large_status(2)
        status["ranks"][0]["protection_reason"] = "x" * (5 << 20)
        service = Service(SimpleNamespace(status=lambda: status), None, False)
        with folder.address() as address:
            await service.start(address)
            try:
                return await asyncio.to_thread(Client(folder).status)
            finally:
                await service.stop()

    folder = job_folder.claim(tmp_path)
    assert len(asyncio.run(ask())["ranks"]) == 2


def test_a_login_node_reads_the_journal_and_is_told_where_to_ask(tmp_path, monkeypatch):
    """On a shared disk, another host's lock is held, and nobody listens on its socket."""
    monkeypatch.setattr("mulligan.rpc.client._ELSEWHERE_SECONDS", 0.1)
    folder = job_folder.claim(tmp_path)
    journal = Journal(folder.journal)
    with folder.address() as address, socket.socket(socket.AF_UNIX) as theirs:
        theirs.bind(address.removeprefix("unix:"))
    with pytest.raises(JobElsewhere, match="another host"):
        Client(folder, timeout=2).status()
    followed = observe.entries_of(folder, follow=True)
    assert next(followed)["event"] == "started"
    journal.write("finished")
    monkeypatch.setattr(folder, "is_live", lambda: False)
    assert [entry["event"] for entry in followed] == ["finished"]


def test_a_watch_outlasts_a_cut_link(monkeypatch, capsys):
    ended = {"state": "finished", "ranks": [], "exit_code": None}
    answers = [
        large_status(1),
        MulliganError("this node cannot reach the coordinator"),
        large_status(1),
        ended,
    ]
    monkeypatch.setattr(observe, "_status", Mock(side_effect=answers))
    monkeypatch.setattr(observe, "_WATCH_SECONDS", 0)
    display.show_statuses(observe._watch(None), in_place=False)
    shown = capsys.readouterr().out
    assert shown.count("running") == 3 and shown.count("out of date: this node cannot reach") == 1
    assert "has no ending" in shown
    assert [call.args[1] for call in observe._status.call_args_list[1:]] == [3, 30, 3]


def test_a_watch_ends_with_a_command_that_can_be_copied(monkeypatch):
    screen = Console(file=io.StringIO(), width=40, force_terminal=True, color_system=None)
    monkeypatch.setattr(display, "_console", lambda: screen)
    reason = "continue with `mulligan resume --job-dir /a/path/that/is/long` on every node"
    display.show_statuses([large_status(1), {"state": "finished", "ranks": [], "reason": reason}], True)
    assert reason in screen.file.getvalue()
