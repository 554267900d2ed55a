"""Debian's Slurm on the hosts of `hosts.py`. Jobs in `high` pre-empt those in `low`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from .cluster import TIMEOUT, wait_for
from .hosts import network

UNPACKED = Path(sys.prefix) / "lib/mulligan-slurm"
# No credentials: the hosts reach only each other. No cgroups: they would be the machine's.
_SETTINGS = {
    "ClusterName": "test",
    "SlurmctldHost": "host0",
    "SlurmUser": "root",
    "AuthType": "auth/none",
    "CredType": "cred/none",
    "MailProg": "/bin/true",
    "MpiDefault": "none",
    "ProctrackType": "proctrack/linuxproc",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "SlurmdParameters": "config_overrides",
    "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
    # A requeued job is held back for this long, or by default for two minutes.
    "AuthInfo": "cred_expire=5",
}


class Slurm:
    """Commands run on the first host, in `folder`, which stands for a shared file system."""

    def __init__(self, folder, hosts):
        self.folder, self.hosts = folder, hosts
        (self._plugins,) = UNPACKED.glob("usr/lib/*/slurm-wlm")
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("SLURM_")},
            "PATH": f"{Path(sys.executable).parent}:{UNPACKED}/usr/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{self._plugins}:{self._plugins.parent}",
            "SLURM_CONF": str(folder / "slurm/slurm.conf"),
            "XDG_RUNTIME_DIR": str(folder),
            "XDG_CONFIG_HOME": str(folder),
            "OMP_NUM_THREADS": "1",
        }
        self._daemons = []

    def start(self, grace_time, settings):
        home = self.folder / "slurm"
        home.mkdir()
        places = {
            "PluginDir": self._plugins,
            "StateSaveLocation": home / "state",
            "SlurmdSpoolDir": home / "spool-%n",
            "SlurmctldPidFile": home / "slurmctld.pid",
            "SlurmdPidFile": home / "%n.pid",
            "SlurmctldLogFile": home / "slurmctld.log",
            "SlurmdLogFile": home / "%n.log",
        }
        lines = [f"{name}={value}" for name, value in (_SETTINGS | places | settings).items()]
        lines += [f"NodeName={host.name} CPUs=2" for host in self.hosts]
        lines += [
            f"PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime={grace_time}",
            "PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF",
        ]
        (home / "slurm.conf").write_text("\n".join(lines) + "\n")
        self._start_daemon(self.hosts[0], "slurmctld")
        for host in self.hosts:
            # slurmd looks for slurmstepd nowhere else. Only this host sees the mount.
            host.shell(f"mount -t overlay overlay -o ro,lowerdir={UNPACKED}/usr/sbin:/usr/sbin /usr/sbin")
            self._start_daemon(host, "slurmd")

        def is_up():
            assert all(daemon.poll() is None for daemon in self._daemons), self.logs()
            return self.call("sinfo", "-hN", "-plow", "-o%t").split() == ["idle"] * len(self.hosts)

        wait_for(lambda: (home / "state/clustername").exists() or self._daemons[0].poll(), "slurmctld")
        wait_for(is_up, "the nodes to register")

    def _start_daemon(self, host, name):
        command = host.command(UNPACKED / "usr/sbin" / name, "-D", folder=self.folder)
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self._daemons.append(subprocess.Popen(command, env=self.environment, start_new_session=True, **quiet))

    def close(self):
        for host in self.hosts:
            host.kill()
        for daemon in self._daemons:
            daemon.wait()

    def logs(self):
        return "\n".join(log.read_text()[-3000:] for log in sorted(self.folder.glob("slurm/*.log")))

    def call(self, *words):
        time.sleep(0.1)  # Callers poll, and must leave the cores to the job.
        result = subprocess.run(
            self.hosts[0].command(*words, folder=self.folder),
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert result.returncode == 0, result.stderr + self.logs()
        return result.stdout

    def types(self, line):
        """For a line of the docs; see tests/docs/test_coverage.py."""
        return self.call("sh", "-c", line)

    def submit(self, *words):
        return self.call("sbatch", "--parsable", *words).strip()

    def show(self, job):
        """Such as `JobState`, `Restarts` and `ExitCode`."""
        return dict(word.partition("=")[::2] for word in self.call("scontrol", "show", "job", job).split())

    def output(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def has_ended(self, job):
        return self.show(job)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

    def wait(self, job):
        wait_for(lambda: self.has_ended(job), f"job {job} to end")
        return self.show(job)


@contextlib.contextmanager
def cluster(nodes, grace_time=0, **settings):
    """`settings` are lines of slurm.conf."""
    if os.geteuid() != 0:
        pytest.skip("Slurm and its hosts need root")
    if not UNPACKED.exists():
        pytest.skip("Slurm is not unpacked; `make test` does that")
    with (
        tempfile.TemporaryDirectory(prefix="mulligan-slurm-") as folder,
        network(nodes) as hosts,
        contextlib.closing(Slurm(Path(folder), hosts)) as slurm,
    ):
        slurm.start(grace_time, settings)
        yield slurm
