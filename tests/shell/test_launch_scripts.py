"""Whatever a launch script does to its environment, its programs are protected, or else they are reported."""

import json
import os
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from mulligan.agent import environment
from mulligan.job import journal
from mulligan.job.machine import Machine
from mulligan.job.settings import Settings
from tests.harness.cluster import TIMEOUT, script_path
from tests.harness.shell import Shell
from tests.harness.tiers import variation

PROBE = """
import ctypes, json, os, sys
own, maps = ctypes.CDLL(None), open("/proc/self/maps").read()
own.mulligan_variable.restype = ctypes.c_char_p
print(json.dumps({
    "shim": "libmulligan_shim" in maps and own.ncclGroupStart() == 0,
    "gpus": own.mulligan_variable(b"MULLIGAN_GPUS").decode(),
    "hooks": sum(type(each).__name__ == "_TorchFinder" for each in sys.meta_path),
    "preload": "theirs.so" in maps,
    "site": hasattr(sys, "their_site"),
    "variables": dict(os.environ),
}))
"""
# These reach the simulator as a program reaches the vendor's driver. The first has no context.
READER = "import ctypes, sys; d = ctypes.CDLL(sys.argv[1]); assert d.nvmlInit_v2() == d.cuInit(0) == 0"
# The second stays until it has been reported, since the agent can only find a process that is still there.
USER = """import ctypes, os, sys, time; assert ctypes.CDLL(sys.argv[1]).cudaSetDevice(0) == 0
while f"process {os.getpid()} " not in open("job/journal.jsonl").read(): time.sleep(0.01)"""
FIND_DRIVER = """
machine=$($PYTHON -c 'import pathlib, sys; from mulligan_sim import machine as m
print(*map("=".join, m.device_environment(pathlib.Path(sys.argv[1])).items()))' $PWD/job/simulator)
driver=$($PYTHON -c 'from mulligan_sim import machine; print(machine.LIBRARY)')
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("built"), Path(__file__).with_name("launchers.c")
    for name, *flags in (
        ("theirs.so", "-shared", "-fPIC", "-DLIBRARY"),
        ("static", "-static"),
        ("sanitized", "-fsanitize=address"),
    ):
        subprocess.run(["cc", *flags, source, "-o", folder / name], check=True)
    (folder / "probe.py").write_text(PROBE)
    (folder / "sitecustomize.py").write_text("import sys; sys.their_site = True")
    return folder


@pytest.fixture
def bash(built):
    """Runs a script with the environment of a job's command."""
    base = {"PATH": os.environ["PATH"], "PYTHON": sys.executable}
    variables = environment.for_job(base, Settings(built, ("bash",), "job"), Machine(("GPU-a",)))

    def run(script):
        return subprocess.run(
            ["bash", "-c", script], env=variables, cwd=built, capture_output=True, text=True, timeout=TIMEOUT
        )

    return run


@pytest.fixture
def job(request, tmp_path, built):
    shell = Shell(tmp_path, unprivileged=getattr(request, "param", False))
    shell.environment |= {"PYTHON": sys.executable, "BUILT": str(built), "USER_CODE": USER, "READER": READER}

    def run(script, *flags):
        done = shell.call("run", "--sim-gpus", 1, "--job-dir", "job", *flags, "bash", "-ec", script)
        events = journal.read(tmp_path / "job/journal.jsonl")
        done.named = lambda name: [entry for entry in events if entry["event"] == name]
        return done

    yield run
    assert not shell.end_leftovers()


THEIRS = "LD_PRELOAD=$PWD/theirs.so PYTHONPATH=$PWD"
IN_PYTHON = f"""$PYTHON -c "import ctypes, os, subprocess, sys; words = [sys.executable, 'probe.py']
theirs = dict(each.split('=') for each in '{THEIRS}'.split()); line = ' '.join(words); %s" """
CLEARED = "os.environ.clear(); os.environ.update(theirs); "


@pytest.mark.parametrize(
    ("script", "has_theirs"),
    [
        (f"export {THEIRS}; $PYTHON probe.py", True),
        ("export LD_PRELOAD=$PWD/theirs.so:$LD_PRELOAD PYTHONPATH=$PWD:$PYTHONPATH; $PYTHON probe.py", True),
        (f"env -i {THEIRS} sh -c 'timeout 99 '$PYTHON' probe.py; :'", True),
        (IN_PYTHON % "subprocess.run(words, env=theirs)", True),
        (IN_PYTHON % "os.waitpid(os.posix_spawn(words[0], words, theirs), 0)", True),
        (IN_PYTHON % (CLEARED + "os.system(line)"), True),
        (IN_PYTHON % (CLEARED + "c = ctypes.CDLL(None); c.popen(line.encode(), b'w'); os.wait()"), True),
        ("unset LD_PRELOAD PYTHONPATH; exec $PYTHON probe.py", False),
        ("PYTHONPATH=$PWD $PYTHON -E probe.py", False),
        ("env -i $PYTHON -I probe.py", False),
    ],
    ids=["export", "prepend", "env", "subprocess", "spawn", "system", "popen", "unset", "-E", "-I"],
)
def test_a_program_has_the_shim_and_the_hooks_and_what_it_was_given(bash, built, script, has_theirs):
    done = bash(script)
    assert not done.stderr
    found = json.loads(done.stdout)
    variables = found.pop("variables")
    assert found == {"shim": True, "gpus": "GPU-a", "hooks": 1, "preload": has_theirs, "site": has_theirs}
    assert not [name for name in variables if "ADDED" in name]
    assert variables.get("LD_PRELOAD", "").startswith(f"{built}/theirs.so") == has_theirs


def test_nothing_is_left_behind_the_environment(bash):
    """Go reads its page size from there, and dies if it finds entries but not that one."""
    code = "import ctypes as c; print(c.POINTER(c.c_size_t).in_dll(c.CDLL(None), 'environ')[1:4])"
    assert bash(f'env -i LC_ALL=C $PYTHON -c "{code}"').stdout == "[0, 0, 0]\n"


def test_a_program_can_be_kept_from_the_shim(bash):
    found = json.loads(bash("MULLIGAN_SHIM=off LD_PRELOAD=$LD_PRELOAD:./theirs.so $PYTHON probe.py").stdout)
    assert not found["shim"] and found["preload"] and found["variables"]["LD_PRELOAD"] == "./theirs.so"


@pytest.mark.parametrize("preload", ["", "LD_PRELOAD=$(cc -print-file-name=libasan.so)"])
def test_address_sanitizer_still_works(bash, preload):
    assert "heap-buffer-overflow" in bash(f"{preload} ./sanitized").stderr


@pytest.mark.parametrize("name", ["ld-musl-x86_64.so.1", "ld-linux-old.so.2"])
def test_a_program_of_another_libc_is_not_given_the_shim(bash, built, name):
    """Each is `env`, with a loader that looks like musl's, or like that of a glibc that is too old."""
    program = Path("/usr/bin/env").read_bytes()
    loader = re.search(rb"/lib[\w/]*/ld-linux[\w.-]+", program)[0]
    (built / name).write_bytes(Path(os.fsdecode(loader)).read_bytes().replace(b"version 2.", b"version_2."))
    (built / "foreign").write_bytes(program.replace(loader, struct.pack(f"{len(loader)}s", name.encode()), 1))
    for each in (name, "foreign"):
        (built / each).chmod(0o755)
    lines = bash("LD_PRELOAD=$LD_PRELOAD:libm.so.6 ./foreign").stdout.splitlines()
    assert "LD_PRELOAD=libm.so.6" in lines
    assert "libmulligan" not in bash("env -i ./foreign cat /proc/self/maps").stdout


def test_a_trainer_with_an_environment_of_its_own_recovers(job):
    train = f"$PYTHON -E {script_path('plain')} 4"
    own = "env -i LD_PRELOAD=$BUILT/theirs.so OMP_NUM_THREADS=1 TORCH_DISABLE_NATIVE_JIT=1"
    done = job(f"{own} {train}; {train}", "--require-protection", "--inject", "kill:step=2")
    lines = done.stdout.splitlines()
    assert done.returncode == 0 and len(lines) == 10 and lines[:5] == lines[5:], done.stderr
    assert [entry["step"] for entry in done.named("recovered")] == [2]
    assert len(done.named("validated")) == 2 and not done.named("unprotected") + done.named("compatibility")


def test_each_process_that_uses_a_gpu_without_the_shim_is_reported(job):
    done = job(f"""{FIND_DRIVER}
        $BUILT/static env -i $machine $PYTHON -c "$READER; import time; time.sleep(0.3)" $driver
        $BUILT/static env -i $machine $PYTHON -c "$USER_CODE" $driver & echo $!; wait $!
        MULLIGAN_SHIM=off $PYTHON -c 'import torch; torch.cuda.init()' 2>/dev/null & echo $!; wait
    """)
    static, kept_off, job_itself = done.named("unprotected")
    assert done.returncode == 0 and done.stdout.split() == [str(static["pid"]), str(kept_off["pid"])]
    assert static["command"][:3] == [sys.executable, "-c", USER] and "keep LD_PRELOAD" in static["reason"]
    assert "torch.cuda.init()" in kept_off["reason"] and "unset MULLIGAN_SHIM" in kept_off["reason"]
    assert "no process" in job_itself["reason"]
    said = [line for line in done.stderr.splitlines() if "protect" in line]
    assert len(said) == 3 and static["reason"] in said[0] and kept_off["reason"] in said[1]


def test_such_a_process_stops_a_job_that_requires_protection(job):
    script = f'{FIND_DRIVER} $BUILT/static env -i $machine $PYTHON -c "$USER_CODE" $driver'
    done = job(script, "--require-protection")
    (found,) = done.named("unprotected")
    assert done.returncode == 1 and f"--require-protection: process {found['pid']} " in done.stderr


@variation
@pytest.mark.parametrize("job", [True], indirect=True, ids=["unprivileged"])
def test_an_ordinary_users_cluster_is_told_too(job):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = (
        "--nnodes=1",
        "--spare-nodes=1",
        "--node-rank=0",
        f"--coordinator={address}",
        "--require-protection",
    )
    done = job("true", *flags)
    assert done.returncode == 0 and "not protected" in done.stderr and done.named("unprotected"), done.stderr
    done = job(f'{FIND_DRIVER} env $machine MULLIGAN_SHIM=off $PYTHON -c "$USER_CODE" $driver', *flags)
    found = done.named("unprotected")[-1]
    assert done.returncode == 1 and f"--require-protection: process {found['pid']} " in done.stderr
