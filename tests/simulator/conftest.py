import subprocess
import sys
from pathlib import Path

import pytest

from mulligan_sim import machine

JOBS = Path(__file__).parent / "jobs"


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """One machine for all, in a folder whose path is too long for a socket."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("MULLIGAN_SIM_SEED", "MULLIGAN_SIM_MEMORY", "MULLIGAN_SIM_NONDETERMINISTIC"):
            patch.delenv(variable, raising=False)
        running = machine.start(3, tmp_path_factory.mktemp("sim") / ("long" * 30))
        running.job_environment = running.direct_environment() | {"OMP_NUM_THREADS": "1"}
        running.job_environment.pop("CUDA_VISIBLE_DEVICES", None)
    with running:
        yield running


@pytest.fixture(scope="session")
def start_job(simulated):
    started = []

    def start(script, *arguments, **variables):
        command = [sys.executable, JOBS / script, *map(str, arguments)]
        environment = simulated.job_environment | variables
        started.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for job in started:
        job.kill()
        job.wait()


@pytest.fixture(scope="session")
def run_job(start_job):
    def run(script, *arguments):
        job = start_job(script, *arguments)
        output, _ = job.communicate(timeout=180)
        assert job.returncode == 0
        return output

    return run
