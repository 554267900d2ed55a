"""One node's undo log: records changes between checkpoints, and undoes them at a rewind. Calls block."""

import contextlib
import heapq
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from mulligan import criu
from mulligan.criu import files, tree
from mulligan.criu.aside import Aside
from mulligan.criu.manifest import DumpManifest, SavedFile
from mulligan.errors import MulliganError, say
from mulligan.host import disks
from mulligan.job_folder import JobFolder
from mulligan.undo import binaries, requests
from mulligan.undo.audit import SECOND, Audit, Doubts, Entries, Findings
from mulligan.undo.recorder import Change, Recorder
from mulligan.undo.records import (
    FORMAT,
    NO_CHECKPOINT,
    DoubtfulChange,
    Ended,
    Given,
    Header,
    Interval,
    Log,
    Name,
    Record,
    Rewound,
    Seen,
)
from mulligan.undo.rollback import Rollback
from mulligan.undo.unfollowed import Unfollowed

_MOST_LINES, _MOST_NAMED = 12, 3
# A sync holds up the script's own calls on that disk, so records are gathered for this long.
_SYNC_SECONDS = 0.05


class History:
    def __init__(
        self, job_folder: JobFolder, streams: Mapping[str, int], stop: Callable[[str], object]
    ) -> None:
        """`stop` ends the job, from any thread."""
        self._job_folder, self._streams, self._stop = job_folder, streams, stop
        self.known_job_dir = job_folder.path
        """The job folder's path as the job's processes know it."""
        self.began = time.time_ns()
        """When the job first started."""
        self._log = Log(job_folder.checkpoints / "undo")
        self._listener: requests.RequestServer | None = None
        self._lock = threading.RLock()
        self._unfollowed = Unfollowed(self._write, self._lock)
        self._doubts = Doubts(())
        self._since = 0
        """The time of the checkpoint that a rewind would go back to."""
        self._recorder: Recorder | None = None
        self._unsynced: queue.SimpleQueue[Path] = queue.SimpleQueue()
        self._homes: set[Path] = set()
        """The folders that files are kept in."""
        threading.Thread(target=self._sync, name="undo-sync", daemon=True).start()

    def keep_in(self, folder: Path, job: str) -> None:
        self._log = Log(folder.resolve() / f"undo-{job}")

    def close(self) -> None:
        if self._listener:
            self._listener.close()
            with self._lock:
                self._write(Ended())
        self._listener = None

    def mark(self, checkpoint: int, frozen: criu.FrozenTree) -> None:
        """Starts a new interval, before the dumped processes continue. A move has no checkpoint."""
        if checkpoint != NO_CHECKPOINT or self._recorder:
            if checkpoint != NO_CHECKPOINT:
                self._since = time.time_ns()
            self._begin(checkpoint, list(requests.under_way(frozen.held)), frozen.written)
            self.listen()

    def listen(self) -> None:
        """Before restored processes run."""
        if self._recorder:
            self._listener = self._listener or requests.RequestServer(self.known_job_dir, self._prepare)
            self._listener.report_reads_since(min(self._since, self._doubts.since) - SECOND)
            self._unfollowed.survey()

    def take_over(self) -> None:
        """For processes that have moved here, with their files as they are."""
        self._recorder = None
        if intervals := self._log.intervals():
            last = next(
                (each for each in reversed(intervals) if each.checkpoint != NO_CHECKPOINT), intervals[0]
            )
            self._since = _time_of(last)
            self._continue(intervals[-1])

    def go_back(self, checkpoint: int, images: Path) -> None:
        """Precondition: no process of the job is left, on any node."""
        self.close()
        aside = Aside(self._job_folder.rewound)
        try:
            with self._rewind_lock():
                self._go_back(checkpoint, DumpManifest.of(images), aside)
        except OSError as error:
            raise MulliganError(f"cannot put back {error.filename}: {error.strerror}") from None
        finally:
            self.report(aside.changed)

    def report(self, changed: Mapping[Path, Path | None]) -> None:
        lines = [
            f"{path} is back as it was at the checkpoint"
            + (f"; what came later is in {kept}" if kept else "")
            if os.path.lexists(path)
            else f"{path} was not there at the checkpoint, and is now {kept}"
            for path, kept in changed.items()
        ]
        for line in lines[:_MOST_LINES]:
            say(line)
        if lines:
            self._list(lines)
        if rest := lines[_MOST_LINES:]:
            say(f"{len(rest)} more files were put back or moved aside; {self._listing} lists them")

    def expire(self, checkpoints: Collection[int]) -> None:
        """Deletes the records that none of these checkpoints needs."""
        intervals = self._log.intervals()
        starts = {each.checkpoint: index for index, each in enumerate(intervals)}
        for interval in intervals[: min((starts[each] for each in checkpoints if each in starts), default=0)]:
            interval.remove()

    def _go_back(self, checkpoint: int, manifest: DumpManifest, aside: Aside) -> None:
        intervals = self._log.since(checkpoint)
        if not intervals:
            files.check(manifest)
            say(f"{self._log.folder} lacks this checkpoint, so only files that were open are put back")
            self._since, self._doubts = time.time_ns(), Doubts(())
            self._begin(checkpoint, [])
            return
        try:
            logs = self._read(intervals)
            rollback = Rollback(self._records(logs))
        except MulliganError as error:
            raise MulliganError(
                f"{error}; to go on with the files as they are, remove {self._log.folder}"
            ) from None
        files.check(manifest, rollback.covers)
        self._since = _time_of(intervals[0])
        doubts, findings = self._audit(intervals[0], logs)
        interval = self._log.begin(NO_CHECKPOINT, Header(FORMAT, self.began, []))
        interval.append(Rewound(intervals[0].number))
        rollback.carry_out(interval, aside)
        self._continue(intervals[0], doubts)
        if findings.unfollowed:
            say(
                f"since the checkpoint the job has run {_some(findings.unfollowed)}, which Mulligan cannot "
                "follow; of what that changed, only the files that its arguments name are put back"
            )
        if left := findings.left:
            say(f"these changed with no record in the undo log, and stay as they are: {_some(left)}")
            self._list([f"{path} has changed with no record, and stays as it is" for path in left])

    def _audit(self, first: Interval, logs: Sequence[Entries]) -> tuple[Doubts, Findings]:
        """Raises if the job has used a file that it may have changed with no record."""
        header, spared = first.header(), self._spared()
        ours = tuple(f"{path}/" for path in (self._job_folder.path, self._listing.parent, self.known_job_dir))
        checkpoints = (f"{self._log.folder.parent}/checkpoint-", f"{self._log.folder}")

        def is_spared(path: str) -> bool:
            return path.startswith((*ours, *checkpoints)) or _inode_at(path) in spared

        accepted = self._accepted.stat().st_mtime_ns if self._accepted.exists() else 0
        findings = Audit(logs, self._since, is_spared).examine(self._records(logs), accepted)
        earlier = [DoubtfulChange(*each) for each in (header.doubts if header else ())]
        doubts = Doubts([*(each for each in earlier if each.changed > accepted), *findings.doubts])
        pending = filter(None, map(doubts.met_by, header.pending if header else ()))
        if used := [*findings.used, *pending]:
            raise MulliganError(self._refusal(used))
        return doubts, findings

    @property
    def _accepted(self) -> Path:
        return self._log.folder / "accepted"

    def _refusal(self, used: Sequence[DoubtfulChange]) -> str:
        first = min(used, key=lambda each: each.path.endswith("/"))
        self._list([f"{each.path} may have been changed by {each.cause}" for each in used])
        rest = f" (so did others, which {self._listing} lists)" if len(used) > 1 else ""
        return (
            f"the job uses {first.path}, which changed after a checkpoint{rest} while it ran {first.cause}, "
            "whose changes Mulligan cannot follow or undo; if the change is the job's, take it back; "
            f"then, or to go on with the files as they are, run `touch {self._accepted}` and resume"
        )

    @property
    def _listing(self) -> Path:
        return self._job_folder.rewound.with_suffix(".txt")

    def _list(self, lines: Sequence[str]) -> None:
        with contextlib.suppress(OSError):
            self._listing.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._listing.open("a", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in lines)

    def _read(self, intervals: Sequence[Interval]) -> list[Entries]:
        """This node's records, and the other nodes' records of shared files."""
        first = intervals[0]
        own = [entry for interval in intervals for entry in interval.read()]
        if any(isinstance(record, Rewound) and record.interval < first.number for _, record in own):
            raise MulliganError("the job's files have since been taken back to an older checkpoint")
        others = [
            [
                entry
                for interval in log.since(first.checkpoint)
                for entry in interval.read()
                if self._shares(entry[1])
            ]
            for log in self._other_logs()
        ]
        return [own, *others]

    def _records(self, logs: Sequence[Entries]) -> Iterator[Record]:
        """In the order of their time."""
        spared = self._spared()
        for _, record in heapq.merge(*logs, key=lambda entry: entry[0]):
            if not (isinstance(record, Name) and _inode_at(record.path) in spared):
                yield record

    def _other_logs(self) -> list[Log]:
        own = self._log.folder
        found = own.parents[1].glob(f"node-*/{own.name}") if own.parent.match("node-*") else ()
        return [Log(folder) for folder in found if folder != own]

    def _shares(self, record: Record) -> bool:
        if not isinstance(record, Name | Seen | Given):
            return True
        folder = next(each for each in Path(record.path).parents if each.is_dir())
        return disks.is_remote(folder) or disks.mount_point(folder) == disks.mount_point(self._log.folder)

    def _rewind_lock(self) -> contextlib.AbstractContextManager[None]:
        """Nodes rewind one at a time. The first restores all shared files."""
        return disks.lock(self._log.folder.parents[1]) if self._other_logs() else contextlib.nullcontext()

    def _continue(self, interval: Interval, doubts: Doubts | None = None) -> None:
        """The processes are in the state that they had when that interval began."""
        header = interval.header() or Header(FORMAT, self.began, [])
        self.began = header.began
        self._doubts = doubts or Doubts(DoubtfulChange(*each) for each in header.doubts)
        self._begin(NO_CHECKPOINT, header.pending)

    def _begin(
        self, checkpoint: int, pending: Sequence[Sequence[str]], written: Sequence[SavedFile] = ()
    ) -> None:
        with self._lock:
            interval = self._log.begin(checkpoint, Header(FORMAT, self.began, pending, self._doubts.all))
            ours = (self._log.folder, self._job_folder.simulator)
            recorder = Recorder(interval, self.began, self._spared(), ours, self._on_written)
            recorder.note_open(written)
            self._recorder = recorder
            self._unfollowed.begin_interval()
            for request in pending:
                self._record(recorder, request, None)
            recorder.is_at_start = False
            for path in (interval.records, self._log.folder):
                self._unsynced.put(path)

    def _spared(self) -> set[tuple[int, int]]:
        return {tree.inode_of(os.fstat(descriptor)) for descriptor in self._streams.values()}

    def _prepare(self, request: Sequence[str], reply: int) -> bool:
        """Records a change. Stops the job if it is about to use a file that a rewind could not restore."""
        with self._lock:
            if doubt := self._doubts.met_by(request):
                self._stop(self._refusal([doubt]))
                return False
            self._doubts.drop_replaced(request)
            if (recorder := self._recorder) and recorder.interval.records.exists():
                try:
                    self._record(recorder, request, reply)
                except Exception as error:
                    # Otherwise another process was quicker, and has asked for itself.
                    if not (isinstance(error, FileNotFoundError) and error.filename in request):
                        self._give_up(recorder, f"the change to {request[-1]}", error)
            return True

    def _record(self, recorder: Recorder, request: Sequence[str], reply: int | None) -> None:
        change = Change(request[0])
        if change is not Change.PROGRAM:
            recorder.prepare(request, is_waiting=reply is not None)
        elif binaries.is_unfollowed_program(request[1]):
            self._unfollowed.on_start(request[1], reply)
            recorder.before_unfollowed(request[2], request[3:])
        if reply is not None:
            self._unfollowed.survey_soon()

    def _write(self, record: Record) -> None:
        if (recorder := self._recorder) and recorder.interval.records.exists():
            try:
                recorder.interval.append(record)
            except OSError as error:
                self._give_up(recorder, "the job's programs", error)
            self._unsynced.put(recorder.interval.records)

    def _give_up(self, recorder: Recorder, what: str, error: Exception) -> None:
        recorder.interval.give_up()
        say(
            f"cannot record {what} in {self._log.folder} ({error}), "
            "so the job cannot be rewound until its next checkpoint"
        )

    def _on_written(self, path: Path) -> None:
        self._unsynced.put(path)
        if self._log.folder not in path.parents and path.parent not in self._homes:
            self._homes.add(path.parent)
            say(f"large files that the job deletes stay in {path.parent} while a checkpoint needs them")

    def _sync(self) -> None:
        """Runs in the background, or the script would wait for the disk in every step that creates a file."""
        while True:
            paths = {self._unsynced.get()}
            time.sleep(_SYNC_SECONDS)
            while not self._unsynced.empty():
                paths.add(self._unsynced.get())
            for path in (*paths, *{each.parent for each in paths}):
                with contextlib.suppress(OSError):
                    disks.sync(path)


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + rest


def _time_of(interval: Interval) -> int:
    with contextlib.suppress(MulliganError):
        return next((when for when, _ in interval.read()), 0)
    return 0


def _inode_at(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return tree.inode_of(os.lstat(path))
    return None
