"""Where CRIU gets its rights from, and what an administrator could do where it gets none."""

import contextlib
import enum
import functools
import os
import re
import stat
import struct
from pathlib import Path

from mulligan.criu import starter

VARIABLE = "MULLIGAN_USER_NAMESPACE"
_OF_ROOT = (starter.CAP_SYS_PTRACE, starter.CAP_SYS_ADMIN, starter.CAP_NET_ADMIN)
_EFFECTIVE = 1
_FILE_CAPABILITIES = struct.Struct("<II4xI4x")
# Each setting, the value with which it forbids user namespaces, and one that allows them.
_SETTINGS = (
    ("user.max_user_namespaces", "0", "10000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)
_IN_DOCKER = "in Docker, start the container with --privileged"


class Rights(enum.Enum):
    ROOT = "as root"
    FILE_CAPABILITIES = "with CRIU's file capabilities"
    USER_NAMESPACE = "in a user namespace"


def describe(rights: Rights) -> str:
    level = f"whole checkpoints, {rights.value}"
    if rights is not Rights.USER_NAMESPACE:
        return level
    return f"{level}; the job would need none after an administrator's `{setcap_command()}`"


def is_root() -> bool:
    """Of the machine. The root of a user namespace, as in enroot, is not."""
    everyone = Path("/proc/self/uid_map")
    is_outermost = not everyone.exists() or everyone.read_text().split() == ["0", "0", str(2**32 - 1)]
    return is_outermost and all(map(starter.has_capability, _OF_ROOT))


def has_file_capabilities(program: str) -> bool:
    """Those that CRIU needs."""
    try:
        flags, low, high = _FILE_CAPABILITIES.unpack_from(os.getxattr(program, "security.capability"))
        is_ignored = os.statvfs(program).f_flag & os.ST_NOSUID or _status("NoNewPrivs") != "0"
    except OSError:
        return False
    enough = 1 << starter.CAP_CHECKPOINT_RESTORE | 1 << starter.CAP_SYS_ADMIN
    return bool(flags & _EFFECTIVE and (high << 32 | low) & enough and not is_ignored)


def gains_rights(program: str) -> bool:
    """As `sudo` does. In a user namespace it would not."""
    try:
        is_set_id = os.stat(program).st_mode & (stat.S_ISUID | stat.S_ISGID)
        return bool(is_set_id) or "security.capability" in os.listxattr(program)
    except OSError:
        return False


def setcap_command() -> str:
    traces = "" if _setting("kernel.yama.ptrace_scope") in (None, "0") else ",cap_sys_ptrace"
    return f"setcap cap_checkpoint_restore{traces}+ep $(which criu)"


def why_filtered() -> str | None:
    if _status("Seccomp") == "0":
        return None
    return f"only root's CRIU can save processes that have a seccomp filter, as these do; {_IN_DOCKER}"


def why_no_namespace() -> str | None:
    """With what would help."""
    if os.environ.get(VARIABLE) == "0":
        return f"{VARIABLE}=0 keeps the job out of a user namespace; unset it"
    is_special = os.geteuid() == 0 or int(_status("CapEff"), 16)
    if is_special and not starter.has_capability(starter.CAP_SYS_ADMIN):
        return f"CRIU lacks CAP_SYS_ADMIN, and a user namespace would cost the job its rights; {_IN_DOCKER}"
    if not (failure := _try_namespaces()):
        return None
    for name, forbidding, allowing in _SETTINGS:
        if _setting(name) == forbidding:
            return f"user namespaces are turned off; an administrator can run `sysctl {name}={allowing}`"
    if failure.startswith("mount"):
        return f"parts of /proc are covered, so a restored job could not get its own; {_IN_DOCKER}"
    return f"user namespaces are forbidden ({failure}); an administrator can run `{setcap_command()}`"


@functools.cache
def _try_namespaces() -> str:
    """Makes those that a restore needs, which takes a few milliseconds. Returns what has failed."""
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        try:
            starter.unshare_pids()
            if init := os.fork():
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(init, 0)
            else:
                starter.mount_privately("proc", "/proc")
        except OSError as error:
            os.write(theirs, str(error.strerror).encode())
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours) as answer:
        failure = answer.read()
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
        os.waitpid(child, 0)
    return failure


def _status(field: str) -> str:
    found = re.search(rf"(?m)^{field}:\t(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    return found[1] if found else "0"


def _setting(name: str) -> str | None:
    try:
        return Path("/proc/sys", *name.split(".")).read_text().strip()
    except OSError:
        return None
