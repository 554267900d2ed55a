"""A link's own state: what has been sent, received and asked. It does no I/O."""

import asyncio
import collections
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine
from itertools import islice
from typing import Any, Protocol

from google.protobuf.message import DecodeError

from mulligan.errors import MulliganError
from mulligan.protocol import wire
from mulligan.protocol.wire import Malformed
from mulligan.rpc.link_pb2 import Frame, Item

FRAME_BYTES = 64 << 20
_ITEM_OVERHEAD = 32
MESSAGE_BYTES = FRAME_BYTES - 2 * _ITEM_OVERHEAD
# How much a side that only listens takes in before it sends a receipt, so that the other can forget it.
_UNCONFIRMED_BYTES = 64 << 10
_REASON_CHARACTERS = 2000
# Looking these up in protobuf's class takes as long as parsing a small frame.
_MESSAGE, _QUESTION, _ANSWER = Item.MESSAGE, Item.QUESTION, Item.ANSWER
_REFUSAL, _CLOSE = Item.REFUSAL, Item.CLOSE


class LinkClosed(MulliganError):
    """The session is over for good."""


class Transport(Protocol):
    """What moves a link's frames at present: a gRPC stream, or a stream of a mux connection."""

    def wake(self) -> None:
        """There is a frame to take, in the loop's next turn."""

    def drop(self) -> None:
        """Another has taken its place."""

    def linger(self) -> None:
        """The session is over, and only its last frames remain."""


def parse(data: bytes) -> Frame:
    if len(data) > FRAME_BYTES:
        raise Malformed(f"a frame is over {FRAME_BYTES >> 20} MiB")
    try:
        return Frame.FromString(data)
    except DecodeError:
        raise Malformed("a frame is malformed") from None


def encode_reason(text: str) -> bytes:
    return text[:_REASON_CHARACTERS].encode(errors="backslashreplace")


def decode_reason(data: bytes) -> str:
    return data.decode(errors="replace")


def report(error: Exception) -> None:
    """A handler's error is a bug, which must not break the connection that called it."""
    asyncio.get_running_loop().call_exception_handler({"message": "a handler has failed", "exception": error})


def _refuse(question: object) -> object:
    raise MulliganError("the other side takes no questions")


class Link:
    """An ordered, exactly-once session, which outlives a broken connection. Set its handlers in `on_link`."""

    def __init__(self) -> None:
        self.on_message: Callable[[object], None] = lambda message: None
        self.on_question: Callable[[object], object | Awaitable[object]] = _refuse
        """Called in order. A plain result is sent at once, and an awaitable runs as a task."""
        self.on_closed: Callable[[str], None] = lambda reason: None
        """Called once, when anything but this side's `close` ends the session."""
        self.heard_at = time.monotonic()
        self.remote_host = ""
        self.close_reason: str | None = None
        """None while the session lasts."""

        self._loop = asyncio.get_running_loop()
        self._transport: Transport | None = None
        self.on_over: Callable[[], None] = lambda: None
        """For the server or the dialer: the session has ended, by either side's doing."""

        # Counts of items since the session began: confirmed <= written <= sent.
        self._confirmed = self._written = self._sent = 0
        self._unconfirmed: collections.deque[tuple[Item.Kind, bytes, int]] = collections.deque()
        self._receipt_asked = self._flush_until = 0
        self.received = 0
        self._unconfirmed_bytes = 0
        self._owes_frame = False

        # An asker sees its answer before what was sent after it, which thus waits for a turn of the loop.
        self._unseen_answer: asyncio.Future[object] | None = None
        self._held: collections.deque[Item] | None = None
        self._owes_receipt_for_held = False

        self._asked: dict[int, asyncio.Future[object]] = {}
        self._has_changed = asyncio.Event()
        """Wakes `flush` at each receipt, and when no more can come."""
        self._answering: set[asyncio.Future[object]] = set()

    @property
    def is_connected(self) -> bool:
        return self._transport is not None and self.close_reason is None

    def send(self, *messages: object) -> None:
        """Never blocks. After the session's end it does nothing."""
        for message in messages:
            self._queue(_MESSAGE, wire.encode(message))

    def ask(self, message: object) -> Coroutine[Any, Any, object]:
        """The question takes its place in the order now, and not when the result is awaited."""
        number = self._sent
        self._queue(_QUESTION, wire.encode(message))
        answer: asyncio.Future[object] = self._loop.create_future()
        if self.close_reason is None:
            self._asked[number] = answer
        else:
            answer.set_exception(self._closed_error())
        return self._wait(answer)

    async def flush(self) -> None:
        """Returns once the other side has all that was sent so far, or raises LinkClosed if it never will."""
        self._flush_until = wanted = self._sent
        if self._confirmed < wanted:
            self._owe_frame()
        while self._confirmed < wanted:
            if self.close_reason is not None and self._transport is None:
                raise self._closed_error()
            self._has_changed.clear()
            await self._has_changed.wait()

    def close(self, reason: str = "") -> None:
        """What was sent still goes out, if there is a connection."""
        if self.close_reason is not None:
            return
        self._queue(_CLOSE, encode_reason(reason))
        self.close_reason = reason
        for answer in self._asked.values():
            if not answer.done():
                answer.set_exception(self._closed_error())
        self._asked.clear()
        if self._transport is None:
            self._abandon()
        else:
            self._transport.linger()
        self.on_over()

    # For the server, the dialer and their streams.

    def end(self, reason: str) -> None:
        """A `close` that the link's user did not ask for, and must hear of."""
        if self.close_reason is None:
            self.close(reason)
            self.call(self.on_closed, reason)

    def call(self, handler: Callable[[Any], object], argument: object) -> None:
        try:
            handler(argument)
        except Exception as error:
            report(error)

    @property
    def is_finished(self) -> bool:
        """The session is over, and the other side has confirmed as much."""
        return self.close_reason is not None and self._confirmed == self._sent

    def hand_over(self, transport: Transport | None) -> None:
        """Takes no more from the present transport. The next must be attached before it takes a frame."""
        self._transport, self._held = transport, None

    def attach(self, transport: Transport, received_there: int) -> None:
        previous = self._transport
        self.hand_over(transport)
        if previous is not None and previous is not transport:
            previous.drop()
        self.heard_at = time.monotonic()
        try:
            self._confirm(received_there)
        except Malformed as error:
            self.end(str(error))
        self._written = self._receipt_asked = self._confirmed

    def detach(self, transport: Transport) -> None:
        if self._transport is transport:
            self.hand_over(None)
            if self.close_reason is not None:
                self._abandon()

    def take_frame(self) -> bytes | None:
        count = self._sent - self._written
        if not count and not self._owes_frame:
            return None
        frame = Frame(received=self.received, first=self._written)
        self._owes_frame, self._unconfirmed_bytes = False, 0
        room = FRAME_BYTES - _ITEM_OVERHEAD
        # From the end, since thousands of items may wait for a receipt.
        newest = [self._unconfirmed[-1]] if count == 1 else [*islice(reversed(self._unconfirmed), count)]
        for kind, body, question in reversed(newest):
            room -= len(body) + _ITEM_OVERHEAD
            if room < 0:
                break
            item = frame.items.add()
            item.body = body
            if kind != _MESSAGE:
                item.kind, item.question = kind, question
            self._written += 1
        if self._receipt_asked < self._flush_until and self._receipt_asked < self._written:
            frame.wants_receipt, self._receipt_asked = True, self._written
        return frame.SerializeToString()

    def receive(self, transport: Transport, data: bytes) -> None:
        if self._transport is not transport:
            return
        self.heard_at = time.monotonic()
        try:
            frame = parse(data)
            if frame.received != self._confirmed:
                self._confirm(frame.received)
            if frame.first != self.received + len(self._held or ()) and self.close_reason is None:
                raise Malformed("a frame is out of order")
            # A slice: protobuf's lists have no iterator, and a loop over one ends in a costly IndexError.
            for item in frame.items[:]:
                if self._held is not None:
                    self._held.append(item)
                elif self._unseen_answer is not None:
                    self._held = collections.deque([item])
                    self._loop.call_soon(self._release, self._held)
                else:
                    self._deliver(item)
        except Malformed as error:
            self.end(str(error))
            return
        self._unconfirmed_bytes += len(data)
        if frame.wants_receipt or self._unconfirmed_bytes > _UNCONFIRMED_BYTES:
            self._owes_receipt_for_held = self._held is not None
            self._owe_frame()

    def _release(self, held: collections.deque[Item]) -> None:
        if held is not self._held:
            return  # The next transport brings these again.
        self._unseen_answer = None
        try:
            while held and self._unseen_answer is None:
                self._deliver(held.popleft())
        except Malformed as error:
            self.end(str(error))
        finally:
            if held:
                self._loop.call_soon(self._release, held)
            else:
                self._held = None
                if self._owes_receipt_for_held:
                    self._owes_receipt_for_held = False
                    self._owe_frame()

    def _deliver(self, item: Item) -> None:
        self.received += 1
        kind = item.kind
        if kind == _CLOSE:
            self._owe_frame()
            self.end(decode_reason(item.body))
        elif self.close_reason is not None:
            pass
        elif kind == _MESSAGE:
            self.call(self.on_message, wire.decode(item.body))
        elif kind == _QUESTION:
            self._answer(self.received - 1, self.on_question, wire.decode(item.body))
        elif kind in (_ANSWER, _REFUSAL) and (number := item.question) in self._asked:
            result = wire.decode(item.body) if kind == _ANSWER else None
            answer = self._asked.pop(number)
            if answer.cancelled():
                return
            if kind == _ANSWER:
                answer.set_result(result)
            else:
                answer.set_exception(MulliganError(decode_reason(item.body)))
            self._unseen_answer = answer
        else:
            raise Malformed("a frame holds an item that makes no sense")

    async def _wait(self, answer: asyncio.Future[object]) -> object:
        try:
            return await answer
        finally:
            if self._unseen_answer is answer:
                self._unseen_answer = None

    def _answer(self, number: int, find: Callable[[Any], object], argument: object) -> None:
        try:
            answer = find(argument)
            if inspect.isawaitable(answer):
                task = asyncio.ensure_future(answer)
                self._answering.add(task)
                task.add_done_callback(functools.partial(self._answer, number, self._result_of))
            else:
                self._queue(_ANSWER, wire.encode(answer), number)
        except MulliganError as error:
            self._queue(_REFUSAL, encode_reason(str(error)), number)
        except asyncio.CancelledError:
            self._queue(_REFUSAL, b"the other side has given up on the question", number)
        except Exception as error:
            self._queue(_REFUSAL, encode_reason(f"internal error on the other side: {error!r}"), number)
            report(error)

    def _result_of(self, task: asyncio.Future[object]) -> object:
        self._answering.discard(task)
        return task.result()

    def _queue(self, kind: Item.Kind, body: bytes, question: int = 0) -> None:
        if self.close_reason is not None:
            return
        if len(body) > MESSAGE_BYTES:
            self.end(f"a message is over {FRAME_BYTES >> 20} MiB")
            return
        self._unconfirmed.append((kind, body, question))
        self._sent += 1
        if self._transport is not None:
            self._transport.wake()

    def _owe_frame(self) -> None:
        self._owes_frame = True
        if self._transport is not None:
            self._transport.wake()

    def _confirm(self, count: int) -> None:
        if not self._confirmed <= count <= self._written:
            raise Malformed("a frame has a receipt for what was never sent")
        for _ in range(count - self._confirmed):
            self._unconfirmed.popleft()
        self._confirmed = count
        self._has_changed.set()

    def _abandon(self) -> None:
        self._unconfirmed.clear()
        self._has_changed.set()

    def _closed_error(self) -> LinkClosed:
        return LinkClosed(self.close_reason or "the link is closed")
