"""`doctor`, `plan` and `report`."""

import json
import math
import random
from html.parser import HTMLParser

import pytest

from mulligan.cli import report, waste
from mulligan.job.history import History

PLAN = "plan", "--state-size", "1T", "--step-time", "2s"
HOSTILE = '</style></td><script>alert("x")</script><img src=//nowhere>\ud800'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.classes, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.classes.append(dict(attributes).get("class"))

    def handle_data(self, data):
        self.texts.append(data)

    def after(self, label):
        return self.texts[self.texts.index(label) + 1]


def journal(text="kill"):
    recovered = {
        "event": "recovered",
        "fault": text,
        "ranks": [1],
        "step": 5,
        "phases": {text: 1, "replay": 1},
    }
    return [
        {"event": "started", "time": 1000, "format": 1, "command": ["python", text]},
        {**recovered, "time": 1102, "seconds": 2, "source": "peer"},
        {"event": "checkpoint", "time": 1200, "stall_seconds": 3, "path": text},
        {**recovered, "time": 1242, "seconds": 10, "source": "disk"},
        {"event": "measured", "time": 1290, "step": 8, "step_seconds": 1, "gpus": 2, "state_bytes": 1},
        {"event": "stopped", "time": 1300, "reason": text},
        {"event": "finished", "time": 1300, "exit_code": 1, "steps": 9, "ranks": [{"rank": 0}, {"rank": 1}]},
    ]


def test_the_report_adds_up_and_the_jobs_text_stays_text(node):
    node.start_job().communicate()
    (node.job_dir / "journal.jsonl").write_text("".join(json.dumps(e) + "\n" for e in journal(HOSTILE)))
    result = node.call("report", "-o", "page.html", "--checkpoint-interval", "1min", "--restart-time", "5")
    assert result.returncode == 0, result.stderr
    page = Page((node.folder / "page.html").read_text())
    assert (
        not page.tags & {"script", "img", "link", "a"} and HOSTILE.replace("\ud800", "\\ud800") in page.texts
    )
    # 2 + 3 + 10 and the 32 since the checkpoint, against 5 + 40 and 5 + 50.
    assert [page.after(name) for name in ("Time lost", "Restarts would have lost")] == ["47 s", "100 s"]
    assert (page.classes.count("lane"), page.classes.count("phases")) == (2, 2)
    assert "cannot write" in node.call("report", "-o", "missing/page.html").stderr
    assert node.call("report", "-o", node.job_dir / "journal.jsonl").returncode == 2


def test_the_time_lost_by_a_cluster_is_counted_once():
    def at(time, event, **fields):
        return {"event": event, "time": 1000 + time, **fields}

    rewind = {"fault": "node", "ranks": list(range(8, 16)), "source": "buddy", "seconds": 10}
    rewind["phases"] = {"restore": 10}
    history = History(
        [
            at(500, "started"),  # of a node that came late
            at(0, "metrics"),
            at(20, "migrated", ranks=[1], seconds=4),
            at(110, "checkpoint", step=50, seconds=10, stall_seconds=1),
            at(130, "checkpoint", step=60, seconds=10, stall_seconds=1),  # damaged
            at(160, "recovered", step=70, steps_replayed=21, **rewind),
            at(200, "recovered", step=64, steps_replayed=15, **rewind),
            at(210, "coordinator_restarted"),
            at(600, "finished"),
            at(9000, "resuming"),
            at(9003, "resumed", seconds=3),
            at(9021, "recovered", source="peer", seconds=1, phases={"refill": 0.25, "replay": 0.75}),
        ]
    )
    # The move, all from the first checkpoint to the second rewind, the resumption and the last recovery.
    assert history.seconds_lost() == 4 + 100 + 3 + 1
    assert history.seconds_lost_to_restarts(10_000, 0) == 150 + 180 + 600
    text = report.render(history, 60, 5)
    page = Page(text)
    assert [page.classes.count(kind) - 1 for kind in ("idle", "undone", "held")] == [16, 32, 64]
    assert "8-15" in page.texts and 'title="coordinator_restarted' in text
    assert 'style="width:75.00%"' in text


def test_a_report_survives_any_damaged_field():
    dice, junk = (
        random.Random(0),
        [None, -1, 1e999, math.nan, 10**400, "", "x", [], [None, "x"], {}, {"a": []}, True],
    )
    for _ in range(500):
        entries = journal()
        for entry in dice.sample(entries, 3):
            entry[dice.choice(list(entry))] = dice.choice(junk)
        assert "Timeline" in Page(report.render(History(entries), 60, 5)).texts


def test_the_model_agrees_with_a_simulation():
    dice, (work, save, restart, between) = random.Random(0), (40, 5, 20, 100)
    clock = done = 0
    for _ in range(40_000):
        life = dice.expovariate(1 / between)
        clock, done = clock + life, done + work * (max(life - restart, 0) // (work + save))
    assert waste.goodput(work, save, restart, between) == pytest.approx(done / clock, rel=0.02)
    assert waste.best_interval(10, 1, 1e7) == pytest.approx(math.sqrt(2 * 10 * 1e7), rel=0.01)


def test_the_plan_goes_up_to_the_largest_job(node):
    rows = json.loads(node.call(*PLAN, "--json").stdout)["estimates"]
    assert rows[-1]["gpus"] == 100_000 and rows[-1]["seconds_between_failures"] == 1800
    assert 0.01 < rows[0]["mulligan_waste"] < rows[-1]["mulligan_waste"] < rows[-1]["periodic_waste"] < 1
    assert node.call(*PLAN, "--gpus", 100_000, "--mtbf", "1s").stdout.count("100.0%") == 2
    for flag, value in (("--gpus", 100_001), ("--mtbf", "often"), ("--step-time", 0), ("--overhead", "nan")):
        result = node.call(*PLAN, flag, value)
        assert result.returncode == 2 and flag in result.stderr


def test_the_plan_and_the_report_take_a_jobs_own_figures(node):
    def plan(*flags):
        result = node.call("plan", "--job-dir", node.job_dir, "--mtbf", "4000s", "--json", *flags)
        return json.loads(result.stdout) if result.returncode == 0 else result.stderr

    node.start_job().communicate()
    assert "has not been measured" in plan() and "--state-size and --step-time" in node.call("plan").stderr
    measured = {"event": "measured", "gpus": 4, "step_seconds": 2, "state_bytes": 10 << 30}
    entries = [
        {"event": "started", "time": 1000, "format": 1},
        {"event": "recovered", "time": 1030, "seconds": 3, "source": "memory"},
        {**measured, "time": 1055, "step": 20, "overhead_seconds": 0.5, "snapshot_every": 1},
        {**measured, "time": 1183, "step": 84, "overhead_seconds": 0.125, "snapshot_every": 9},
        {"event": "finished", "time": 1215, "exit_code": 0, "steps": 100},
    ]
    (node.job_dir / "journal.jsonl").write_text("".join(json.dumps(e) + "\n" for e in entries))
    found = plan()
    wanted = {"step": 1.875, "overhead": 0.0625, "restart": 12, "recovery": 3, "snapshot_every": 9, "save": 1}
    assert found["assumptions"].items() >= {**wanted, "length": 187.5}.items()
    ((ours,), (often,)) = found["estimates"], plan("--snapshot-every", 1)["estimates"]
    assert ours["gpus"] == 4 and 0.05 < often["mulligan_waste"] < ours["mulligan_waste"]
    assert plan("--steps", 1)["estimates"][0]["periodic_waste"] < ours["periodic_waste"] / 2

    assert node.call("report", "-o", "page.html").returncode == 0
    page = Page((node.folder / "page.html").read_text())
    # 20 steps at 0.5 s and 80 at 0.125 s; a restart takes 12 s, and redoes the first 27.
    figures = [page.after(name) for name in ("Overhead", "Restarts would have lost", "Time saved")]
    assert figures == ["20 s", "39 s", "16 s"]


def test_the_doctor_dumps_a_process_and_says_what_to_fix(node):
    def examine(**variables):
        result = node.call("doctor", "--json", env=variables)
        findings = {each["check"]: each for each in map(json.loads, result.stdout.splitlines())}
        assert result.returncode == (not all(each["works"] for each in findings.values()))
        return findings

    found = examine()
    assert found["torch"]["works"] and "has dumped and restored" in found["criu"]["detail"]
    broken = examine(MULLIGAN_CRIU="/bin/false")["criu"]
    assert not broken["works"] and "unset MULLIGAN_CRIU" in broken["detail"]
