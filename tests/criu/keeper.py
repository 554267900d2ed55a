"""What an agent is to its host: keeps one tree there, and does with it as the test says."""

import contextlib
import errno
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

from mulligan.criu.freezer import standstill
from mulligan.criu.tcp import netlink
from tests.criu.conftest import new_job


class Keeper:
    """The test's side. It has the methods of `Duties`."""

    def __init__(self, host, found, folder):
        self.host = host
        command = host.command(sys.executable, "-m", __name__, folder=Path(__file__).parents[2])
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._send((found, folder))

    def _send(self, message):
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def begin(self, name, *arguments):
        self._send((name, arguments))

    def finish(self):
        error, value = pickle.load(self._process.stdout)
        if error:
            raise error
        return value

    def __getattr__(self, name):
        return lambda *arguments: self.begin(name, *arguments) or self.finish()

    def close(self):
        self._process.communicate()


class Duties:
    def __init__(self, job, block):
        self._job, self._block = job, block
        self.ask, self.tell, self.answer, self.crash = job.ask, job.tell, job.answer, job.crash
        self.local_addresses = netlink.local_addresses

    def start(self, environment=None):
        self._job.start({2: 2}, environment)

    def freeze(self):
        self._folder = self._job.new_folder()
        self._still = self._block.enter_context(self._job.freezing(self._folder))
        return self._folder

    def standstill(self):
        self._still = self._block.enter_context(standstill(self._job.root))

    def survey(self):
        return self._still.survey()

    def save(self):
        self._still.save()
        return self._folder

    def kill(self):
        self._still.kill()
        self._block.close()
        self._job.wait()

    def retarget(self, routes):
        self._still.retarget(routes)

    def restore(self, folder, routes):
        restored = self._block.enter_context(self._job.restoring(folder, {2: 2}, routes))
        self._job.child, self._job.root = restored.child, restored.root
        return restored

    def leave(self):
        self._block.close()

    def abandon(self):
        with contextlib.suppress(KeyError), self._block:
            raise KeyError
        self._job.child = None

    def forbid_destroying(self):
        netlink.destroy = mock.Mock(side_effect=OSError(errno.EOPNOTSUPP, "not in this kernel"))

    def reset(self):
        self._block.close()
        self._job.crash()


def main():
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    found, folder = pickle.load(requests)
    os.setsid()
    with new_job(folder, found) as job, contextlib.ExitStack() as block, contextlib.suppress(EOFError):
        duties = Duties(job, block)
        while True:
            name, arguments = pickle.load(requests)
            try:
                answer = (None, getattr(duties, name)(*arguments))
            except Exception as error:
                traceback.print_exc()
                answer = (error, None)
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    main()
