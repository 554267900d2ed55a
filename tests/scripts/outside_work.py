"""Does what a user namespace would prevent, before and after a pause, and prints how each went."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

GROUP = int(sys.argv[1])


def attempt():
    yield subprocess.check_output(["./set-group-id", "-g"], text=True).strip()
    # This ssh is a shell.
    script = 'cat; stat -c %u /etc/passwd; echo "$WORD $PWD $(umask) $0" >&2; exit 7'
    options = {"cwd": "/usr", "umask": 0o27, "env": {"WORD": "é", "PATH": f"{os.getcwd()}:/usr/bin:/bin"}}
    ssh = subprocess.run(["ssh", "-c", script, "a b"], input=b"in", capture_output=True, **options)
    yield ssh.returncode, ssh.stdout.decode(), ssh.stderr.decode()
    for number in (signal.SIGTERM, signal.SIGKILL):
        with subprocess.Popen(["./ssh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE) as sleeper:
            sleeper.stdout.readline()
            sleeper.send_signal(number)
            yield sleeper.stdout.read(), sleeper.wait()
    yield os.system("./ssh -c 'exit 3'") >> 8

    (path := Path("file")).touch()
    os.symlink("file", "link")
    os.lchown("link", -1, GROUP)
    yield os.stat(path).st_gid == os.getgid()
    subprocess.run(["chgrp", str(GROUP), path], check=True)
    yield subprocess.check_output(["./ssh", "-c", "stat -c %g file link; rm file link"], text=True)
    try:
        shutil.chown(".", user=1)
    except OSError as error:
        yield error.strerror


TELL_GROUP = "./ssh", "-c", "cut -d' ' -f5 /proc/self/stat"
with subprocess.Popen(TELL_GROUP, stdout=subprocess.PIPE, preexec_fn=os.setpgrp) as leader:
    assert int(leader.stdout.read()) == leader.pid, "it is in another process group"
print(list(attempt()), flush=True)
Path("paused").touch()
while not os.path.exists("go"):
    time.sleep(0.01)
print(list(attempt()))
