"""Hosts on one machine: network namespaces around a switch, each with a name of its own. It takes root."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from .cluster import wait_for


class Host:
    def __init__(self, name, address=None):
        self.name, self.address = name, address
        # The namespaces last for as long as this waits for the end of its input.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "--propagation=slave", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            pytest.skip("this user may not make network namespaces")
        self.pid = self._holder.pid
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/net")

    def command(self, *words, folder=None):
        """`nsenter` becomes the program, so its pid and signals are the program's."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, f"--wdns={folder or os.getcwd()}", *map(str, words)]

    def shell(self, script):
        subprocess.run(self.command("sh", "-ec", script), check=True)

    def cut(self):
        """Its packets vanish, and nobody is told."""
        self.switch.shell(f"ip link set {self.name} nomaster")

    def mend(self):
        self.switch.shell(f"ip link set {self.name} master switch")

    def processes(self):
        found = []
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                found += [pid] * (pid != self.pid and os.readlink(f"/proc/{pid}/ns/net") == self._namespace)
        return found

    def kill(self):
        """All that was started here, at once."""

        def is_empty():
            pids = self.processes()
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
            return not pids

        wait_for(is_empty, f"the processes of {self.name} to end")

    def close(self):
        self.kill()
        self._holder.communicate()


@contextlib.contextmanager
def network(count):
    """Yields hosts named host0, host1 and so on, which reach each other and nothing else."""
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(contextlib.closing(Host("switch")))
        switch.shell("ip link add switch type bridge; ip link set switch up")
        hosts = [
            stack.enter_context(contextlib.closing(Host(f"host{number}", f"10.77.0.{number + 1}")))
            for number in range(count)
        ]
        names = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "hosts"
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{h.address} {h.name}\n" for h in hosts))
        for host in hosts:
            host.switch = switch
            switch.shell(
                f"ip link add {host.name} type veth peer name eth0 netns {host.pid};"
                f"ip link set {host.name} master switch up"
            )
            host.shell(
                f"hostname {host.name}; mount --bind {names} /etc/hosts; ip link set lo up;"
                f"ip address add {host.address}/24 dev eth0; ip link set eth0 up"
            )
        yield hosts
