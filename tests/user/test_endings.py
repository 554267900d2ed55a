"""What is no fault, the bounds on restarts, and the other commands."""

import signal
import sys
from pathlib import Path

import pytest

from mulligan.job.build_store import SHIM
from mulligan.user.agent.restarts import MOST_WITHOUT_PROGRESS
from tests.harness.cluster import ROOT, wait_for
from tests.harness.shell import TWO_RANKS
from tests.harness.tiers import variation, variations
from tests.user.conftest import Layout, results_in

USER = "run", "--mode", "user"


@pytest.mark.parametrize(
    ("layout", "plan", "code"),
    [
        (Layout(ranks=1), "backward 2 0 exit", 3),
        *variations(
            (Layout(), "update 2 1 raise", 1),
            (Layout(torchrun=True), "import - 1 exit", 1),
            (Layout(torchrun=True), "end - 1 raise", 1),
            (Layout("simulator", torchrun=True), "backward 2 1 raise", 1),
        ),
    ],
)
def test_the_scripts_own_error_passes_through(jobs, layout, plan, code):
    result = jobs.run(layout, plan)
    assert result.codes == [code], str(result)
    assert (jobs.folder / plan).exists() and not result.named("fault") and not result.said, str(result)
    assert ("ValueError: the script's own" in result.errors) == plan.endswith("raise")


@variation
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("layout", [Layout(ranks=1), Layout("simulator", torchrun=True)])
def test_a_signal_ends_the_job(jobs, layout, number):
    """SIGINT cannot end a rank that waits in a collective, with Mulligan or without. SIGTERM must."""
    waiting, line = range(layout.ranks if number == signal.SIGINT else 1), -1
    job = jobs.launch(layout, *(f"backward 2 {rank} wait" for rank in waiting))
    for _ in waiting:
        line = jobs.await_line(job, "waiting", line + 1)
    job.send_signal(number)
    result = jobs.result(job)
    assert result.codes == [1 if layout.torchrun else 128 + number], str(result)
    assert not result.named("fault") and "forcefully" not in result.errors, str(result)


@variation
def test_a_device_error_that_comes_back_is_the_scripts_own(jobs):
    result = jobs.run(Layout(), "backward 3 1 device-error!")
    assert result.codes == [1] and "uncorrectable ECC" in result.errors, str(result)
    assert [(entry["fault"], entry["step"]) for entry in result.recoveries] == [("sticky", 3)]


def test_restarts_without_progress_are_bounded(jobs):
    done = jobs.call(*USER, "--", "sh", "-c", "echo started; kill -9 $$")
    assert (done.returncode, done.stdout.count("started")) == (1, 1 + MOST_WITHOUT_PROGRESS)
    assert f"restarted from step 0 {MOST_WITHOUT_PROGRESS} times" in done.stderr


@variation
def test_a_job_that_may_not_recover_saves_and_can_be_resumed(jobs):
    expected = jobs.clean(Layout())
    first = jobs.run(Layout(), "backward 4 1 kill", flags=["--max-recoveries", 0])
    assert first.codes == [1] and "`mulligan resume` continues from step 4" in first.said, str(first)
    assert "not for --mode user" in jobs.call("export", "--job-dir", jobs.job_dir).stderr
    second = jobs.result(jobs.in_background("resume", "--job-dir", jobs.job_dir))
    assert second.succeeded and second.named("resumed")[0]["step"] == 4, str(second)
    assert results_in(first.lines + second.lines) == expected


@variation
@pytest.mark.parametrize(("backend", "gpus"), [("gloo", [-1, -1]), ("simulator", [0, 1])])
def test_the_commands_on_a_running_job(jobs, backend, gpus):
    layout = Layout(backend)
    expected = jobs.clean(layout)
    job = jobs.launch(layout, "backward 3 1 wait", flags=["--allow-inject"])
    jobs.await_line(job, "waiting")
    wait_for(lambda: [rank["step"] for rank in jobs.json("status")[0]["ranks"]] == [3, 3], "step 3")
    (status,) = jobs.json("status")
    pids = {int(line.split()[2]): int(line.split()[-1]) for line in jobs.lines() if line.startswith("start")}
    shown = [(rank["trainer_pid"], rank["gpu"], rank["protection"]) for rank in status["ranks"]]
    assert (status["state"], shown) == ("running", [(pids[rank], gpus[rank], "peer") for rank in (0, 1)])
    assert SHIM.name not in Path(f"/proc/{pids[0]}/maps").read_text()
    for command in ("checkpoint", "suspend", "log --rank 0", "migrate --rank 0", "inject sticky"):
        refused = jobs.call(*command.split())
        assert refused.returncode == 1 and "--mode user" in refused.stderr, refused

    assert jobs.call("inject", "trainer:rank=1").returncode == 0
    result = jobs.result(job)
    assert result.succeeded and results_in(result.lines) == expected, str(result)
    events = ["started", "injected", "fault", "checkpoint", "recovered", "checkpoint", "finished"]
    assert [entry["event"] for entry in jobs.json("events")] == events


def test_a_script_that_never_registers_is_told_and_gets_no_shim(jobs):
    done = jobs.call(*USER, "--", "sh", "-c", 'echo "$LD_PRELOAD$MULLIGAN_SIM_MACHINE"')
    assert (done.returncode, done.stdout) == (0, "\n")
    assert "not protected" in done.stderr and "mulligan.user.register" in done.stderr


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--snapshot-every auto", "--snapshot-every is not for --mode user"),
        ("--inject sticky", "cannot inject sticky"),
        *variations(
            ("--spare-gpus 1", "--spare-gpus is not"),
            ("--no-validate", "--no-validate is not"),
            ("--inject kill:call=3", "logs no calls"),
            ("--mode users", "transparent or user"),
        ),
    ],
)
def test_what_needs_a_proxy_is_refused(jobs, flags, named):
    done = jobs.call(*USER, *flags.split(), "--", "true")
    assert done.returncode == 2 and named in done.stderr


def test_without_mulligan_the_api_is_a_plain_loop_that_imports_nothing(jobs):
    script = """if True:
        import sys
        from mulligan import user
        with user.register(replicated=[]) as training:
            training.allow(1)
            for step in training.steps(2, lambda: print("update")):
                print(training.load(), step)
        assert not {"torch", "cffi", "grpc", "mulligan._shim"} & sys.modules.keys()
    """
    done = jobs.call("-c", script, program=[sys.executable])
    assert (done.stdout, done.stderr) == ("0 0\nupdate\n0 1\nupdate\n", "")


@variation
@pytest.mark.parametrize("gpus", [(), ("--sim-gpus", 2)])
def test_the_example(jobs, gpus):
    command = "--", *TWO_RANKS, ROOT / "examples/user_mode.py"
    # Transparent mode where it can run, to show that the script's additions do no harm there.
    clean = jobs.call("run", *gpus, *command) if gpus else jobs.call(*command[1:], program=())
    struck = jobs.call(*USER, *gpus, "--inject", "trainer:rank=1,step=7,phase=backward", *command)
    assert clean.returncode == struck.returncode == 0 and "from a replica; 1 step" in struck.stderr, struck
    assert results_in(struck.stdout.splitlines()) == results_in(clean.stdout.splitlines()) != set()
    assert not list(jobs.folder.glob("mulligan/*/checkpoints/*"))
