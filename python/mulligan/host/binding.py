"""Gives a proxy its trainer's numactl, taskset and ulimit settings, since it runs NCCL and pins memory."""

import contextlib
import ctypes
import os
import platform
import re
import resource
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

# Not those on address space, file size or CPU time, which would count Mulligan's own use.
_LIMITS = ("MEMLOCK", "NOFILE", "STACK", "CORE", "NPROC", "RTPRIO", "NICE")
# With any of these, OpenMP keeps the main thread on one core, which says nothing of the process.
_THREAD_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")

# As /proc/PID/numa_maps names them, in the order of their numbers.
_MODES = ("default", "prefer", "bind", "interleave", "local", "prefer (many)", "weighted interleave")
_FLAGS = {"static": 1 << 15, "balancing": 1 << 13}  # not "relative": the file shows the real nodes
_POLICY = re.compile(rf"({'|'.join(map(re.escape, reversed(_MODES)))})(?:=([a-z|]+))?(?::([-,\d]+))?")
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MOST_NODES = 1024
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Binding:
    """Only what differs from the agent's settings, so that another node's defaults apply to the rest."""

    cpus: tuple[int, ...] = ()
    memory_policy: str = ""
    limits: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The soft and the hard one."""


def read(pid: int, environment: Mapping[str, str]) -> Binding:
    try:
        theirs, ours = _whole(pid), _whole(os.getpid())
    except OSError:  # it has exited
        return Binding()
    by_openmp = any(environment.get(name, "").lower() not in ("", "false") for name in _THREAD_BINDINGS)
    return Binding(
        () if by_openmp or theirs.cpus == ours.cpus else theirs.cpus,
        "" if theirs.memory_policy == ours.memory_policy else theirs.memory_policy,
        dict(theirs.limits.items() - ours.limits.items()),
    )


def restore(binding: Binding, pid: int) -> Binding:
    """CRIU brings back only a trainer's limits. Returns what applies on this machine."""
    if not os.sched_getaffinity(0).issuperset(binding.cpus):
        return replace(binding, cpus=(), memory_policy="")
    _bind_threads(pid, binding.cpus)
    return binding


def adopt(binding: Binding) -> None:
    """Applies what it may. Call it before starting threads, which inherit the memory policy."""
    _bind_threads(os.getpid(), binding.cpus)
    if binding.memory_policy:
        _set_memory_policy(binding.memory_policy)
    for name, (soft, hard) in binding.limits.items():
        with contextlib.suppress(ValueError):  # above our own hard limit
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (soft, hard))
    if "STACK" in binding.limits:
        _size_new_stacks()


def _whole(pid: int) -> Binding:
    limits = {name: resource.prlimit(pid, getattr(resource, f"RLIMIT_{name}")) for name in _LIMITS}
    return Binding(tuple(sorted(os.sched_getaffinity(pid))), _memory_policy(pid), dict(limits))


def _memory_policy(pid: int) -> str:
    """That of its first mapping, which inherits the process's. Reading further would walk all its pages."""
    try:
        with Path(f"/proc/{pid}/numa_maps").open("rb", buffering=0) as maps:
            policy = _POLICY.match(maps.read(256).decode(errors="replace").partition(" ")[2])
    except FileNotFoundError:  # a kernel without NUMA
        return ""
    return policy[0] if policy else ""


def _set_memory_policy(text: str) -> None:
    policy = _POLICY.fullmatch(text)
    assert policy
    mode, flags, nodes = policy.groups("")
    mask = 0
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", nodes):
        mask |= (2 << int(last or first)) - (1 << int(first))
    number = _MODES.index(mode) + sum(_FLAGS[flag] for flag in flags.split("|") if flag in _FLAGS)
    bits = mask.to_bytes(_MOST_NODES // 8, "little")
    _libc.syscall(_SET_MEMPOLICY[platform.machine()], number, bits, ctypes.c_ulong(_MOST_NODES))


def _bind_threads(pid: int, cpus: tuple[int, ...]) -> None:
    for thread in os.listdir(f"/proc/{pid}/task") if cpus else ():
        with contextlib.suppress(OSError):  # it has ended, or its cgroup has none of them
            os.sched_setaffinity(int(thread), cpus)


def _size_new_stacks() -> None:
    """glibc reads the limit only when a program starts."""
    if (size := resource.getrlimit(resource.RLIMIT_STACK)[0]) != resource.RLIM_INFINITY:
        attributes = (ctypes.c_uint64 * 16)()
        _libc.pthread_attr_init(attributes)
        _libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size))
        _libc.pthread_setattr_default_np(attributes)
