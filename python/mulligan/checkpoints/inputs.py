"""Inherited descriptors that read a plain file, as in `< data`. The job must go on from where it was."""

import fcntl
import os
import stat
from collections.abc import Iterator, Mapping

from mulligan.checkpoints.manifest import Input


def _files(streams: Mapping[str, int]) -> Iterator[tuple[str, int, str]]:
    for name, descriptor in streams.items():
        only_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY
        if only_read and stat.S_ISREG(os.fstat(descriptor).st_mode):
            yield name, descriptor, os.readlink(f"/proc/self/fd/{descriptor}")


def note(streams: Mapping[str, int]) -> dict[str, Input]:
    """While the job is frozen."""
    return {name: Input(path, os.lseek(file, 0, os.SEEK_CUR)) for name, file, path in _files(streams)}


def rewind(streams: Mapping[str, int], noted: Mapping[str, Input]) -> list[str]:
    """Returns a warning for each input that the job had begun to read, and that it no longer has."""
    left = dict(noted)
    for name, descriptor, path in _files(streams):
        if name in left and left[name].path == path:
            os.lseek(descriptor, left.pop(name).offset, os.SEEK_SET)
    return [
        f"the job had read {old.offset} bytes of {old.path} as descriptor {name}, and has it no more"
        for name, old in left.items()
        if old.offset
    ]
