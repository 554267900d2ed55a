"""`mulligan` as a user types it, with the real agent, proxies and torchrun."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.cluster import GPT, ROOT, TIMEOUT, wait_for
from tests.harness.descriptors import open_files
from tests.harness.shell import TORCHRUN, TWO_RANKS, Shell
from tests.harness.tiers import variation, variations


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    for pid in shell.processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def read_until_held(job, ranks):
    lines = []
    while sum(line.startswith("step 5 ") for line in lines) < ranks:
        lines.append(job.stdout.readline())
        assert lines[-1], job.stderr.read()
    return lines


def test_a_killed_proxy_changes_no_line_and_the_trainer_never_sees_a_driver(shell):
    (shell.folder / "decoy.c").write_text("int cuInit(unsigned flags) { return 0; }")
    for soname in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(
            ["cc", "-shared", f"-Wl,-soname,{soname}", "-o", soname, "decoy.c"], cwd=shell.folder, check=True
        )
    # Without Mulligan at all, so that the comparison also shows that the shim changes no bit.
    direct = shell.call("--gpus", 2, "--", *TWO_RANKS, GPT, program=(sys.executable, "-m", "mulligan_sim"))
    shell.environment["LD_LIBRARY_PATH"] = str(shell.folder)
    shell.hold_after_step_5()

    job = shell.start("run", "--sim-gpus", 2, "--", *TWO_RANKS, GPT)
    lines = read_until_held(job, 2)
    (before,) = shell.json("status")
    assert [(rank["rank"], rank["step"], rank["gpu"], rank["protection"]) for rank in before["ranks"]] == [
        (0, 6, 0, "peer"),
        (1, 6, 1, "peer"),
    ]
    for rank in before["ranks"]:
        maps = Path(f"/proc/{rank['trainer_pid']}/maps").read_text()
        assert (
            "libmulligan_shim.so" in maps
            and "mulligan_sim/lib" not in maps
            and f"{shell.folder}/lib" not in maps
        )

    (log,) = shell.json("log", "--rank", 1)
    assert {"cudaLaunchKernel", "cublasLtMatmul", "ncclAllReduce", "optimizerStepEnd"} <= {
        call["name"] for call in log["calls"]
    }
    assert any(call["kernel"].startswith("at::native::") for call in log["calls"])
    assert all(
        call["bytes"] and call["stream"] != "default"
        for call in log["calls"]
        if call["name"] == "ncclAllReduce"
    )
    assert "ncclAllReduce" in shell.call("log", "--rank", 1).stdout
    assert (
        shell.call("log", "--rank", 2).stderr
        == "mulligan: there is no rank 2 in this job; its ranks are 0, 1\n"
    )

    os.kill(before["ranks"][1]["proxy_pid"], signal.SIGKILL)
    after = wait_for(
        lambda: [status for status in shell.json("status") if status["recoveries"]], "the recovery"
    )[0]
    assert after["ranks"][1]["trainer_pid"] == before["ranks"][1]["trainer_pid"]
    assert after["ranks"][1]["proxy_pid"] != before["ranks"][1]["proxy_pid"]
    with open(os.open(shell.folder / "hold", os.O_RDWR)):
        lines += job.stdout.readlines()
    assert job.wait(TIMEOUT) == 0, job.stderr.read()
    assert len(lines) == 26 and sorted(lines) == sorted(direct.stdout.splitlines(keepends=True))
    events = shell.json("events")
    (recovery,) = (entry for entry in events if entry["event"] == "recovered")
    assert (recovery["fault"], recovery["ranks"], recovery["source"], recovery["steps_replayed"]) == (
        "kill",
        [1],
        "peer",
        1,
    )
    assert (events[-1]["event"], events[-1]["exit_code"], events[-1]["steps"]) == ("finished", 0, 12)
    assert [rank["protection"] for rank in events[-1]["ranks"]] == ["peer", "peer"]
    assert "protection at the end: peer" in shell.call("status").stdout
    assert not shell.processes()


@pytest.mark.parametrize("how", ["kill -9", *variations("Ctrl-C")])
def test_nothing_is_left_behind(shell, how):
    shell.hold_after_step_5()
    named = set(os.listdir("/dev/shm"))
    job = shell.start("run", "--sim-gpus", 1, "--", sys.executable, GPT)
    read_until_held(job, 1)
    assert shell.json("status")[0]["ranks"][0]["proxy_pid"] in shell.processes()
    # No file of the job's has a name, so none can outlive its processes.
    held = [path for pid in shell.processes() for path in open_files(pid).values()]
    assert all(
        path.endswith("(deleted)") for path in held if path.startswith("/dev/shm/") and path[9:] not in named
    )
    if how == "Ctrl-C":
        os.killpg(job.pid, signal.SIGINT)
    else:
        job.kill()
    job.communicate(timeout=TIMEOUT)
    wait_for(lambda: not shell.processes(), "every process to end")


def test_a_use_of_refused_memory_that_fails_unnoticed_stops_the_job_even_under_torchrun(shell):
    (shell.folder / "managed.py").write_text(
        "from ctypes import *\ncuda, memory = CDLL(None), c_void_p(1)\ncuda.cudaDeviceSynchronize()\n"
        "print(cuda.cudaMallocManaged(byref(memory), c_size_t(4), 1), flush=True)\n"
        "cuda.cudaMemcpy(byref(result := c_int()), memory, c_size_t(4), 4); print(result, flush=True)\n"
    )
    result = shell.call("run", "--sim-gpus", 1, "--", *TORCHRUN, "managed.py")
    assert (result.returncode, result.stdout) == (1, "801\n")
    refused, stopped = result.stderr.splitlines()
    assert refused == (
        "mulligan: rank 0: cudaMallocManaged is not supported: managed memory cannot cross into the proxy;"
        " use ordinary CUDA tensors, and an optimizer that is not paged"
        f" (it gets an error at {shell.folder}/managed.py:4)"
    )
    assert "managed.py:5); the script got no exception" in stopped


@pytest.mark.parametrize("rank", [7, *variations(1)])
def test_a_fault_for_a_rank_that_does_not_exist_is_one_line(shell, rank):
    result = shell.call(
        "run", "--sim-gpus", 2, "--inject", f"kill:rank={rank},step=5", "--", sys.executable, GPT
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert f"there is no rank {rank}" in result.stderr


@variation
def test_a_wheel_runs_outside_the_checkout(shell):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", shell.folder, ROOT],
        check=True,
        capture_output=True,
    )
    target = shell.folder / "installed"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--target",
        target,
    ]
    subprocess.run([*install, *shell.folder.glob("*.whl")], check=True)
    shell.environment["PYTHONPATH"] = str(target)
    script = """if True:
        import os, torch, mulligan, mulligan_sim
        print(*map(os.path.realpath, (mulligan.__file__, mulligan_sim.__file__, os.environ["LD_PRELOAD"])))
        print(torch.ones(3, device="cuda").sum().item())
    """
    flags = ["--sim-gpus", 1, "--inject", "sticky:call=2"]
    result = shell.call("run", *flags, "--", sys.executable, "-c", script, program=(target / "bin/mulligan",))
    *paths, answer = result.stdout.split()
    assert answer == "3.0" and "recovered" in result.stderr, result.stderr
    copy = Path(paths[0]).parents[1]  # of the installation, which the job runs from
    assert len(paths) == 3 and not copy.is_relative_to(ROOT)
    assert all(
        Path(path).read_bytes() == (target / Path(path).relative_to(copy)).read_bytes() for path in paths
    )
