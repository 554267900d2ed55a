"""`mulligan run`: the checks before a job, and the two processes that put it together and keep it.

    wrapper    what the shell started: passes signals on, and exits with the command's status
    └─ agent   in a process group of its own: runs the job, its proxies and the gRPC service
       └─ the command, back in the wrapper's process group, so that the terminal treats it as the shell's own

Both are child subreapers and each watches the other, so whichever is killed, the other ends every process.
"""
