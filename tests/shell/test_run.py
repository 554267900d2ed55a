"""`mulligan run` passes everything through, and leaves nothing behind however it ends."""

import json
import os
import pty
import signal
import sys

import pytest

from .conftest import TIMEOUT

# A launcher that, like torchrun, gives its worker a session of its own and complains if the worker dies.
TREE = "(setsid sleep 600 &); (setsid sh -c 'echo ready; exec sleep 600'; echo Traceback >&2) & wait"
# Blocked signals are taken one at a time, so a doubled one is printed twice.
PRINT_SIGNALS = """
import os, signal
wanted = {signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
if os.isatty(0):
    print(input(), flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGTERM:
    print(number.name, flush=True)
"""
# Opening a terminal makes it a session leader's own.
ON_TERMINAL = ("bash", "-c", 'exec <"$(tty)"; exec "$@"', "bash")


def test_streams_descriptors_and_status_pass_through(node):
    reader, writer = os.pipe()
    script = f"cat; echo err >&2; echo extra >/dev/fd/{writer}; exit 7"
    result = node.call("run", "--job-dir", node.job_dir, "sh", "-c", script, input="in\n", pass_fds=[writer])
    os.close(writer)
    with open(reader) as extra:
        assert (result.returncode, result.stdout, result.stderr, extra.read()) == (
            7,
            "in\n",
            "err\n",
            "extra\n",
        )
    entries = node.entries()
    assert list(entries) == ["started", "settings", "leaving", "finished"]
    assert entries["leaving"]["proxy_alive"]
    assert (entries["finished"]["exit_code"], entries["finished"]["steps"]) == (7, 3)
    assert node.job_dir.stat().st_mode & 0o777 == 0o700
    assert not (node.job_dir / "coordinator.sock").exists()


def test_command_gets_the_users_environment_with_spares_hidden(node):
    script = "import json, os; print(json.dumps(dict(os.environ)))"
    extra = {"FAKE_GPUS": "4", "CUDA_VISIBLE_DEVICES": "3,1,0", "LC_ALL": "C.UTF-8"}
    result = node.call("run", "--spare-gpus", 1, "--", sys.executable, "-c", script, env=extra)
    assert json.loads(result.stdout) == node.environment | extra | {"CUDA_VISIBLE_DEVICES": "3,1"}


@pytest.mark.parametrize(("prefix", "ignored"), [(("env", "--default-signal=HUP"), 0), (("nohup",), 1)])
def test_signals_are_default_except_under_nohup(node, prefix, ignored):
    result = node.call("run", "grep", "^Sig[IB]", "/proc/self/status", prefix=prefix)
    blocked, ignoring = (int(line.split()[1], 16) & (2**31 - 1) for line in result.stdout.splitlines())
    assert (blocked, ignoring) == (0, ignored)


def test_flags_reach_the_job(node):
    flags = "--hang-timeout 2.5 --snapshot-every 9 --snapshot-memory 1G --log-budget 5.5MiB --copy-budget 0"
    flags += " --max-recoveries 0 --no-validate --inject kill:step=1 --inject nccl"
    assert node.call("run", "--job-dir", node.job_dir, *flags.split(), "true").returncode == 0
    expected = {"hang_timeout": 2.5, "snapshot_every": 9, "snapshot_memory": 2**30, "log_budget": 5 << 20}
    expected |= {"copy_budget": 0, "max_recoveries": 0, "validate": False, "faults": ["kill:step=1", "nccl"]}
    assert {name: node.entries()["settings"][name] for name in expected} == expected


def test_each_signal_is_forwarded(node):
    job = node.start("run", sys.executable, "-c", PRINT_SIGNALS)
    assert job.stdout.readline() == "ready\n"
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        job.send_signal(number)
        assert job.stdout.readline() == number.name + "\n"
    job.terminate()
    assert job.wait(TIMEOUT) == 0


def test_terminal_is_read_and_its_signals_arrive_once(node):
    keyboard, terminal = pty.openpty()
    job = node.start("run", sys.executable, "-c", PRINT_SIGNALS, stdin=terminal, prefix=ON_TERMINAL)
    os.close(terminal)
    assert job.stdout.readline() == "ready\n"
    os.write(keyboard, b"typed\n")
    assert job.stdout.readline() == "typed\n"
    # While the front is stopped, the command takes the terminal's copy, and a second could not merge with it.
    job.send_signal(signal.SIGSTOP)
    os.write(keyboard, b"\x03")
    assert job.stdout.readline() == "SIGINT\n"
    job.send_signal(signal.SIGCONT)
    job.send_signal(signal.SIGUSR1)
    assert job.stdout.readline() == "SIGUSR1\n"
    os.close(keyboard)
    assert job.stdout.readline() == "SIGHUP\n"
    job.terminate()
    assert job.communicate(timeout=TIMEOUT) == ("", "")


@pytest.mark.parametrize(
    ("victim", "number", "status", "journalled"),
    [
        ("front", signal.SIGTERM, 143, 143),
        ("group", signal.SIGINT, 130, 130),
        ("front", signal.SIGKILL, -9, 137),
        ("group", signal.SIGKILL, -9, 137),
        ("agent", signal.SIGKILL, 1, 1),
    ],
)
def test_nothing_outlives_the_job(node, victim, number, status, journalled):
    job = node.start_job(TREE)
    node.wait_until(lambda: len(node.processes()) >= 6)  # within an exec, a process shows no environment
    os.kill(
        {"front": job.pid, "group": -job.pid, "agent": node.entries()["started"]["agent_pid"]}[victim], number
    )
    assert job.wait(TIMEOUT) == status
    if status < 0:
        node.wait_until(lambda: not node.processes())
    assert not node.processes()
    assert "Traceback" not in job.stderr.read()
    assert node.entries()["finished"]["exit_code"] == journalled
    assert not (node.job_dir / "coordinator.sock").exists()


def test_stopped_job_prints_its_reason_and_nothing_else(node):
    job = node.start_job(TREE, flags=["--allow-inject"])
    node.call("inject", "lost")
    assert job.communicate(timeout=TIMEOUT) == ("", "mulligan: rank 0 lost its GPU\n")
    assert job.returncode == 1
    assert not node.processes()
    assert list(node.entries())[-2:] == ["stopped", "finished"]
    assert "stopped: rank 0 lost its GPU" in node.call("status").stdout


def test_bug_in_the_agent_ends_the_job(node):
    job = node.start_job(TREE, flags=["--allow-inject"])
    node.call("inject", "hang")
    assert job.wait(TIMEOUT) == 1
    assert "ZeroDivisionError" in node.entries()["stopped"]["reason"]
    assert not node.processes()


def test_stuck_shutdown_is_cut_short(node):
    job = node.start_job(env={"FAKE_JOB": "stuck-exit"})
    assert "did not shut down" in job.communicate(timeout=TIMEOUT)[1]
    assert job.returncode == node.entries()["finished"]["exit_code"] == 0
    assert not node.processes()


def test_signal_during_start_up_ends_the_job(node):
    job = node.start("run", "--job-dir", node.job_dir, "sleep", 600, env={"FAKE_JOB": "slow-start"})
    node.wait_until(lambda: "entering" in node.entries())
    job.send_signal(signal.SIGINT)
    (node.job_dir / "go").touch()
    assert job.communicate(timeout=TIMEOUT) == ("", "")
    assert job.returncode == 130


def test_orphans_are_reaped_while_the_job_runs(node):
    job = node.start_job("echo ready; (sleep 0.1 & echo $!); exec cat")
    orphan = job.stdout.readline().strip()
    node.wait_until(lambda: not os.path.exists(f"/proc/{orphan}"))
    assert job.poll() is None


def test_process_substitution_keeps_its_output(node):
    node.call("run", "echo", "kept", prefix=("bash", "-c", 'exec "$@" > >(tac >log)', "bash"))
    node.wait_until(lambda: not node.processes())
    assert (node.folder / "log").read_text() == "kept\n"


def test_script_without_an_interpreter_line_runs_in_sh(node):
    (node.folder / "plain").write_text("echo plain $1\n")
    (node.folder / "plain").chmod(0o755)
    assert node.call("run", "./plain", "--flag").stdout == "plain --flag\n"
