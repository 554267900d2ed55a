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


def check_group():
    """The signal reaches the program itself, which is gone by the time that the leader can act on it."""
    script = "echo $$ $(cut -d' ' -f5 /proc/self/stat); exec sleep 600"
    leader = subprocess.Popen(["./ssh", "-c", script], stdout=subprocess.PIPE, preexec_fn=os.setpgrp)
    program, group = map(int, leader.stdout.readline().split())
    assert group == leader.pid
    if program != leader.pid:
        leader.send_signal(signal.SIGSTOP)
    os.killpg(group, signal.SIGTERM)
    while program != leader.pid and os.path.exists(f"/proc/{program}"):
        time.sleep(0.01)
    leader.send_signal(signal.SIGCONT)
    assert leader.wait() == -signal.SIGTERM


check_group()
print(list(attempt()), flush=True)
Path("paused").touch()
while not os.path.exists("go"):
    time.sleep(0.01)
print(list(attempt()))
