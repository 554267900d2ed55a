"""Descriptors that the tree shares with outside processes: found at a dump, replaced at a restore.

CRIU opens a file or a pipe anew even when it is given one to inherit, and sets a terminal's modes. Only for
a memfd does it take what it is given as it is. So the images are edited to call each of these a memfd.
"""

import itertools
import os
import select
import stat
from collections.abc import Collection, Iterable, Mapping

from mulligan.criu.images import Images, Message
from mulligan.criu.manifest import Shared
from mulligan.criu.tree import Held, inode_of

_CONTROLLING_TERMINAL = os.makedev(5, 0)
_NO_OWNER = {"uid": 0, "euid": 0, "signum": 0, "pid_type": 0, "pid": 0}
# A mapping may refer to the entry of a file or a memfd. CRIU rejects any other entry that no process holds.
_MAPPABLE = ("reg", "memfd")


def name_of(held: Held, outside: Mapping[str, int]) -> str | None:
    names = [name for name, fd in outside.items() if held.is_description(fd)]
    names = names or [name for name, fd in outside.items() if _same_channel(held, fd)]
    # If several match, a duplicate is most likely one of standard output.
    likely = (str(held.fd), *(("0",) if held.access == os.O_RDONLY else ("1", "2")))
    return next((name for name in (*likely, *names) if name in names), None)


def external(held: Held, ours: int) -> str:
    """The CRIU option that marks the descriptor as external, so that CRIU does not try to dump it."""
    if stat.S_ISCHR(held.status.st_mode) and _is_terminal(ours):
        return f"tty[{held.status.st_rdev:x}:{held.status.st_dev:x}]"
    return held.key


def _same_channel(held: Held, ours: int) -> bool:
    same = held.inode == inode_of(os.fstat(ours))
    if stat.S_ISCHR(held.status.st_mode):
        return _is_terminal(ours) and (same or held.status.st_rdev == _CONTROLLING_TERMINAL)
    return same and stat.S_ISFIFO(held.status.st_mode)


def _is_terminal(fd: int) -> bool:
    # A terminal that has hung up fails isatty().
    return os.isatty(fd) or os.readlink(f"/proc/self/fd/{fd}").startswith("/dev/pts/")


def holders(images: Images, file_ids: Collection[int]) -> Iterable[tuple[int, int, int]]:
    """The pid, descriptor and file id of each use of these entries."""
    for pid, table in _tables(images).items():
        yield from ((pid, entry.fd, entry.id) for entry in images.read(table) if entry.id in file_ids)


def exchange(images: Images, shared: Collection[Shared], given: Mapping[str, int]) -> dict[str, int]:
    """Returns the descriptors that CRIU has to inherit, by key."""
    tables = _tables(images)
    inherited = {}
    with images.edit("files") as files, images.edit("memfd") as inodes:
        file_ids = itertools.count(max(file.id for file in files) + 1)
        inode_ids = itertools.count(max((inode.inode_id for inode in inodes), default=0) + 1)
        stand_ins = {}
        for name in sorted({place.name for place in shared}):
            fields = {"id": (file_id := next(file_ids)), "flags": os.O_RDWR, "pos": 0, "fown": _NO_OWNER}
            if name in given:
                label, inode_id = f"mulligan-outside-{file_id}", next(inode_ids)
                blank = dict.fromkeys(("uid", "gid", "size", "shmid", "seals"), 0)
                inodes.append(images.new("memfd", name=label, inode_id=inode_id, **blank))
                file = images.new("files", type="MEMFD", id=file_id, memfd={**fields, "inode_id": inode_id})
                inherited[f"/memfd:{label}"] = given[name]
            else:
                file = images.new("files", type="REG", id=file_id, reg={**fields, "name": os.devnull})
            stand_ins[name] = file

        by_id = {file.id: file for file in files}
        unpollable = {name for name in stand_ins if name not in given or not _pollable(given[name])}
        replaced = set()
        for table in {tables[place.pid] for place in shared}:
            names = {place.fd: place.name for place in shared if tables[place.pid] == table}
            with images.edit(table) as entries:
                for entry in entries:
                    if entry.fd in names:
                        replaced.add(entry.id)
                        entry.id, entry.type = stand_ins[names[entry.fd]].id, stand_ins[names[entry.fd]].type
                    elif by_id[entry.id].HasField("epfd"):
                        _unwatch(by_id[entry.id].epfd, {fd for fd in names if names[fd] in unpollable})
        files[:] = [file for file in files if file.id not in replaced or any(map(file.HasField, _MAPPABLE))]
        files.extend(stand_ins.values())

    with images.edit("tty-info") as terminals:
        used = {file.tty.tty_info_id for file in files if file.HasField("tty")}
        terminals[:] = [terminal for terminal in terminals if terminal.id in used]
    with images.edit("filelocks") as locks:
        places = {(place.pid, place.fd) for place in shared}
        locks[:] = [lock for lock in locks if (lock.pid, lock.fd) not in places]
    return inherited


def _tables(images: Images) -> dict[int, str]:
    """The image that lists each process's descriptors. A zombie has none."""
    pids = (process.pid for process in images.read("pstree"))
    return {pid: f"fdinfo-{ids.files_id}" for pid in pids for ids in images.read(f"ids-{pid}")}


def _pollable(fd: int) -> bool:
    with select.epoll() as epoll:
        try:
            epoll.register(fd)
        except PermissionError:
            return False
    return True


def _unwatch(epoll: Message, fds: Collection[int]) -> None:
    for target in [target for target in epoll.tfd if target.tfd in fds]:
        epoll.tfd.remove(target)
