"""NCCL communicators. The first build and every rebuild take the same path, so they give the same bits."""

import contextlib
import dataclasses
import os
import queue
import threading
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mulligan._native import ffi, lib
from mulligan.errors import say
from mulligan.faults import FaultKind
from mulligan.job import debug_switches
from mulligan.protocol import messages
from mulligan.protocol.channel import DamagedLog, address_of, pointer, read_count, trailer
from mulligan.protocol.points import Communicator, Count
from mulligan.proxy import vendor
from mulligan.proxy.device_kernels import DeviceKernels
from mulligan.proxy.loop import Loop
from mulligan.proxy.vendor import Failure, Frozen, VendorError, allow_slow, call, result, state

_ABORT_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.02
_configs: dict[tuple[str | None, ...], Any] = {}  # NCCL may keep the pointers
_CONFIG_KEYS = "config.bytes", "config.netName", "config.commName"


class _Refused(Exception):
    """The members of one of the script's communicators will never all come. The coordinator has said why."""


def _config_of(options: Mapping[str, str]) -> Any:
    """The script's configuration, but non-blocking, which aborts need. It has the size of the job's NCCL."""
    key = text, *names = tuple(map(options.get, _CONFIG_KEYS))
    if key not in _configs:
        given = bytes.fromhex(text or "")
        memory = ffi.new("char[]", max(len(given), ffi.sizeof("ncclConfig_t")))
        config = ffi.cast("ncclConfig_t *", memory)
        config[0] = lib.mg_default_config
        # An older library takes the newer struct only if it is not told of a version that it does not know.
        config.version = min(config.version, result("int", "ncclGetVersion"))
        ffi.memmove(memory, given, len(given))
        config.size, config.blocking = len(given) or config.size, 0
        strings = [ffi.NULL if name is None else ffi.new("char[]", name.encode()) for name in names]
        config.netName, config.commName = strings
        _configs[key] = config, memory, strings
    return _configs[key][0]


def _roots_of(options: Mapping[str, str], size: int) -> list[int]:
    """The ranks that make a unique id. NCCL gives each id a run of ranks, and these are the runs' first."""
    count = int(options.get("config.roots", 1))
    return [root * (size // count) + min(root, size % count) for root in range(count)]


@contextlib.contextmanager
def nccl() -> Iterator[None]:
    """Once the proxy is frozen, its communicators belong to the threads that abort them."""
    lib.mg_lock_nccl()
    try:
        if state.channel.epoch != state.epoch:
            raise Frozen
        yield
    finally:
        lib.mg_unlock_nccl()


def _enter_device(device: int) -> None:
    """For a new thread. NCCL ends by selecting the thread's device again, which makes a context on it."""
    lib.mg_call_cudaSetDevice(device)


def _is_pending(real: int) -> bool:
    status = ffi.new("int *")
    with nccl():
        call("ncclCommGetAsyncError", pointer(real), status)
    if status[0] not in (0, lib.ncclInProgress):
        raise VendorError(lib.MG_NCCL, "a communicator", status[0])
    return bool(status[0])


def _settings(record: Any) -> tuple[str, ...]:
    settings = tuple(os.fsdecode(text) for text in trailer(record).split(b"\0") if text)
    if not all(each.startswith(("NCCL_", "config.")) and "=" in each for each in settings):
        raise DamagedLog(state.cursor, "a communicator's settings are malformed")
    return settings


def _apply(settings: Sequence[str]) -> dict[str, str]:
    """Sets NCCL's environment, and returns all the settings by name."""
    options = dict(setting.split("=", 1) for setting in settings)
    options |= debug_switches.new_logs(options, state.channel.epoch)
    options.pop("NCCL_COMM_BLOCKING", None)  # it overrides the configuration, and aborts need ours
    if host := os.environ.get("MULLIGAN_HOSTID"):  # NCCL lets two ranks share a GPU only as two hosts
        options["NCCL_HOSTID"] = host
    # Only what differs is touched, because NCCL's own threads may be reading the environment.
    for variable in [each for each in os.environ if each.startswith("NCCL_") and each not in options]:
        del os.environ[variable]
    for variable, value in options.items():
        if variable.startswith("NCCL_") and os.environ.get(variable) != value:
            os.environ[variable] = value
    return options


def _publish_count(slot: int, count: Count) -> None:
    shared = state.channel.comms[slot]
    shared.collectives, shared.balance = count.collectives, count.balance
    shared.exchanges = count.exchanges + (0,) * (lib.MG_MAX_PEERS - len(count.exchanges))


class Communicators:
    def __init__(self, loop: Loop, device_kernels: DeviceKernels) -> None:
        self._loop, self._device_kernels = loop, device_kernels
        self._connections: dict[int, Any] = {}  # the dispatch loop writes them
        self._known: dict[int, Communicator] = {}
        self._real: dict[int, int] = {}
        self._abortable: dict[int, int] = {}  # and its device; guarded by the NCCL lock
        self._endings: queue.SimpleQueue[threading.Thread] = queue.SimpleQueue()

    def table(self) -> dict[int, Communicator]:
        """The communicators as of the cursor."""
        counts = state.channel.comms
        return {
            slot: dataclasses.replace(
                known,
                count=read_count(counts[slot]),
                connections=bytes(ffi.buffer(self._connections[slot])).rstrip(b"\0"),
            )
            for slot, known in self._known.items()
        }

    @property
    def has_peers(self) -> bool:
        return any(known.count.size > 1 and not known.is_local for known in self._known.values())

    def init_all(self, record: Any) -> None:
        count, name = Count(record.size, 0, 0), f"local {record.comm}"
        for rank in range(record.size):
            member = Communicator(name, rank, record.devices[rank], _settings(record), count, is_local=True)
            self._known[record.comm + rank] = member
            self._publish(record.comm + rank, member)
        self._build_local(name)

    def init(self, record: Any) -> None:
        name = f"{record.name[0]:016x}{record.name[1]:016x}"
        self._create(record, name, record.rank, record.size)

    def split(self, record: Any) -> None:
        parent, counts = self._named(record.parent), state.channel.comms[record.parent]
        counts.collectives += 1
        name = f"{parent.name}/{counts.collectives}"
        join = messages.Join(name, parent.rank, parent.count.size, split=(record.color, record.key))
        with contextlib.suppress(_Refused):
            if (joined := self._join(join, record.comm)).size:
                self._create(record, joined.name, joined.rank, joined.size)

    def end(self, record: Any) -> None:
        slot, known = record.comm, self._named(record.comm)
        real = self._real.pop(slot, None)
        if real is not None and not record.aborted:
            self._loop.drain()
        elif real is not None:
            self._loop.run(state.cursor, lib.MG_UNTIL_DRAINED, _ABORT_GRACE_SECONDS)
        lib.mg_set_comm(slot, ffi.NULL)
        self._known[slot] = dataclasses.replace(known, ended=True)
        if real is not None and lib.mg_device_is_idle():
            self.close(real)
        elif real is not None:
            reason = "the script aborted a collective that was still running"
            self._loop.link.send(messages.Unreplayable(reason))
            with nccl():
                del self._abortable[real]
            call("ncclCommAbort", pointer(real))

    def rewind(self, table: Mapping[int, Communicator]) -> None:
        for slot in self._known.keys() - table.keys():
            # The trainer goes on reading the rank and size of one that a replay has yet to make again.
            _publish_count(slot, Count(0, 0, 0))
        self._known = dict(table)
        for slot, known in table.items():
            self._publish(slot, known)

    def rebuild(self, names: Container[str]) -> None:
        """Builds them in an order that all ranks share, because each build waits for all its members."""
        for slot, known in sorted(self._known.items(), key=lambda item: item[1].name):
            if known.name in names and not known.is_local:
                self._build(slot)
                self._reconnect(self._real[slot], known)
        for name in {known.name for known in self._known.values() if known.is_local and not known.ended}:
            self._build_local(name)

    def connect(
        self, name: str, rank: int, size: int, device: int, settings: Sequence[str], slot: int | None
    ) -> int:
        options = _apply(settings)
        vendor.use_device(device)
        roots, own_id = _roots_of(options, size), b""
        if rank in roots:
            with nccl(), allow_slow():
                call("ncclGetUniqueId", made := ffi.new("ncclUniqueId *"))
            own_id = bytes(ffi.buffer(made))
        ids, config = ffi.new("ncclUniqueId[]", len(roots)), _config_of(options)
        ffi.buffer(ids)[:] = self._join(messages.Join(name, rank, size, own_id, None, slot), slot).unique_id
        vendor.use_device(device)
        with nccl(), allow_slow():
            if len(roots) == 1:
                handle = result("void *", "ncclCommInitRankConfig", size, ids[0], rank, config)
            else:
                handle = result("void *", "ncclCommInitRankScalable", size, rank, len(ids), ids, config)
            real = address_of(handle)
            self._abortable[real] = device
        self._await_ready(real)
        return real

    def settings(self) -> tuple[str, ...]:
        """NCCL's environment as the script last had it, for the proxy's own communicators."""
        latest = list(self._known.values())[-1].settings
        return tuple(setting for setting in latest if setting.startswith("NCCL_"))

    def run(self, real: int, device: int, calls: Iterable[tuple[str, Sequence[Any]]]) -> None:
        """Makes NCCL calls of the proxy's own, as one group. Each lacks its communicator and its stream."""
        stream = vendor.borrow_stream(device)
        with nccl():
            call("ncclGroupStart")
            try:
                for function, arguments in calls:
                    call(function, *arguments, pointer(real), stream)
            finally:
                call("ncclGroupEnd")
        self._await_ready(real)
        vendor.borrow_stream(device)  # only now is the work on the stream, for the drain to wait for
        while self._loop.run(state.cursor, lib.MG_UNTIL_DRAINED, _POLL_SECONDS) != lib.MG_DONE:
            _is_pending(real)  # the dispatch loop may not be watching this one
        _is_pending(real)

    def _await_ready(self, real: int) -> None:
        start = time.monotonic()
        with allow_slow(lib.MG_CONNECTING):
            while _is_pending(real):
                waited = time.monotonic() - start
                if waited > lib.MG_SETUP_SECONDS:
                    raise Failure.of_fault(
                        FaultKind.NCCL, f"a communicator was not ready after {lib.MG_SETUP_SECONDS} seconds"
                    )
                self._loop.pause(min(0.0002 + waited / 10, 0.01))

    def close(self, real: int) -> None:
        """Finalizing may wait for other ranks, so a thread does it while the log goes on."""

        def finish() -> None:
            with contextlib.suppress(Frozen, VendorError):
                _enter_device(device)
                with nccl():
                    call("ncclCommFinalize", pointer(real))
                while _is_pending(real):
                    time.sleep(0.01)
                with nccl():
                    del self._abortable[real]
                # Outside the lock: this waits for the device, which may be waiting for an abort.
                call("ncclCommDestroy", pointer(real))

        with nccl():
            device = self._abortable[real]
        thread = threading.Thread(target=finish, name="close", daemon=True)
        thread.start()
        self._endings.put(thread)

    def abort_all(self) -> None:
        """Runs in the link's thread. All aborts start at once, because one may wait for another."""

        def abort(real: int, device: int) -> None:
            _enter_device(device)
            lib.mg_call_ncclCommAbort(pointer(real))

        lib.mg_lock_nccl()
        threads = [threading.Thread(target=abort, args=each, daemon=True) for each in self._abortable.items()]
        self._abortable.clear()
        lib.mg_unlock_nccl()
        for thread in threads:
            thread.start()
            self._endings.put(thread)

    def await_aborts(self) -> None:
        """If one hangs, the agent kills this process."""
        while not self._endings.empty():
            self._endings.get().join()
        for slot in self._real:
            lib.mg_set_comm(slot, ffi.NULL)
        self._real.clear()

    def _join(self, join: messages.Join, slot: int | None) -> messages.Joined:
        """A replay finds a refusal in the channel, and does not ask again."""
        if slot is None or state.channel.comms[slot].error != lib.ncclRemoteError:
            self._loop.link.send(join)
            if not (joined := self._loop.reply(messages.Joined)).is_refused:
                return joined
        state.channel.comms[slot].error = lib.ncclRemoteError
        raise _Refused

    def _named(self, slot: int) -> Communicator:
        if slot not in self._known:
            raise DamagedLog(state.cursor, f"there is no communicator {slot}")
        return self._known[slot]

    def _create(self, record: Any, name: str, rank: int, size: int) -> None:
        slot, count = record.comm, Count(size, 0, 0)
        self._known[slot] = Communicator(name, rank, record.record.device, _settings(record), count)
        self._publish(slot, self._known[slot])
        try:
            self._build(slot)
        except _Refused:
            self._known[slot] = dataclasses.replace(self._known[slot], ended=True)
        except VendorError as error:
            if not error.is_misuse:
                raise
            if state.cursor >= state.channel.reached:
                say(f"NCCL would not make a communicator ({error}); does each rank have a GPU of its own?")
            state.channel.comms[slot].error = error.code
            self._known[slot] = dataclasses.replace(self._known[slot], ended=True)

    def _build(self, slot: int) -> None:
        known = self._known[slot]
        self._real[slot] = self.connect(
            known.name, known.rank, known.count.size, known.device, known.settings, slot
        )
        lib.mg_set_comm(slot, pointer(self._real[slot]))

    def _reconnect(self, real: int, known: Communicator) -> None:
        """A first collective or message waits on the host for its peers, and later ones do not.

        So an order of calls that was safe on the old communicator could deadlock on a new one.
        """
        bits = int.from_bytes(known.connections, "little")
        buffer = self._device_kernels.prepare(known.device).staging
        if bits & 1:
            own = pointer(buffer + known.rank), pointer(buffer), 1, lib.ncclUint8
            self.run(real, known.device, [("ncclAllGather", own)])
        exchanges = [
            (function, (pointer(buffer + bit), 1, lib.ncclUint8, peer))
            for peer in range(bits.bit_length() // 2)
            for bit, function in enumerate(("ncclSend", "ncclRecv"), 1 + 2 * peer)
            if bits >> bit & 1
        ]
        if exchanges:
            self.run(real, known.device, exchanges)

    def _build_local(self, name: str) -> None:
        members = {slot: known for slot, known in self._known.items() if known.name == name}
        handles, unique_id = {slot: ffi.new("void **") for slot in members}, ffi.new("ncclUniqueId *")
        with nccl(), allow_slow():
            options = _apply(next(iter(members.values())).settings)
            call("ncclGetUniqueId", unique_id)
            call("ncclGroupStart")
            try:
                for slot, known in members.items():
                    vendor.use_device(known.device)
                    size, config = len(members), _config_of(options)
                    call("ncclCommInitRankConfig", handles[slot], size, unique_id[0], known.rank, config)
            finally:
                call("ncclGroupEnd")
            for slot, known in members.items():
                self._real[slot] = address_of(handles[slot][0])
                self._abortable[self._real[slot]] = known.device
        for slot in members:
            self._await_ready(self._real[slot])
            lib.mg_set_comm(slot, pointer(self._real[slot]))

    def _publish(self, slot: int, known: Communicator) -> None:
        _publish_count(slot, known.count)
        state.channel.comms[slot].rank, state.channel.comms[slot].size = known.rank, known.count.size
        bits = ffi.new("uint8_t[]", known.count.size // 4 + 1)
        ffi.memmove(bits, known.connections, len(known.connections))
        lib.mg_track_connections(slot, bits, len(bits))
        self._connections[slot] = bits
