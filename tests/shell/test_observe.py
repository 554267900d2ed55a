"""`status`, `log`, `events` and `inject`, over a real socket."""

import json

import pytest

from mulligan import job_folder
from mulligan.errors import MulliganError
from mulligan.faults import Fault
from mulligan.rpc.client import Client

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
    assert "exit_code=0" in node.call("events").stdout
    assert "has finished" in node.call("log", "--rank", 0).stderr
