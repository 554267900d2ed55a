"""Serves a job over gRPC. protos/mulligan/v1/coordinator.proto documents the methods."""

import asyncio
import contextlib
import inspect
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError

from mulligan.errors import MulliganError
from mulligan.job.faults import Fault
from mulligan.job.journal import Entry, Journal
from mulligan.rpc import coordinator_pb2 as pb
from mulligan.rpc import messages

# Long enough for followers to receive the last entries, short enough that a stalled one holds nothing up.
_DRAIN_SECONDS = 1.0
_REQUEST_BYTES = 64 << 10


Result = TypeVar("Result")
Fields = Mapping[str, Any]


class ServedJob(Protocol):
    def status(self) -> Fields | Awaitable[Fields]: ...
    def read_log(self, rank: int, whole: bool) -> Fields | Awaitable[Fields]: ...
    def inject(self, fault: Fault) -> Awaitable[None] | None: ...
    async def migrate_node(self, name: str, rank: int | None) -> Fields: ...
    async def checkpoint(self, suspend: bool) -> Mapping[str, Any]: ...
    async def migrate(self, rank: int, gpu: int | None) -> Mapping[str, Any]: ...


class Service:
    """Calls the job on the event loop that started it, and nowhere else."""

    def __init__(self, job: ServedJob, journal: Journal, allow_inject: bool) -> None:
        self._job: ServedJob | None = job
        self._journal = journal
        self._allow_inject = allow_inject
        self._server = grpc.aio.server(options=[("grpc.max_receive_message_length", _REQUEST_BYTES)])
        described = pb.DESCRIPTOR.services_by_name["Coordinator"]
        handlers = {method.name: _handler(method, getattr(self, method.name)) for method in described.methods}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(described.full_name, handlers)]
        )

    async def start(self, address: str) -> None:
        try:
            self._server.add_insecure_port(address)
        except RuntimeError:
            raise MulliganError(
                "cannot make a Unix socket in the job folder; choose one on a local disk with --job-dir"
            ) from None
        await self._server.start()
        os.chmod(address.removeprefix("unix:"), 0o600)

    def release_job(self) -> None:
        """The job is ending: from now on, serve only its journal."""
        self._job = None

    async def stop(self) -> None:
        await self._server.stop(_DRAIN_SECONDS)

    async def Status(
        self, request: pb.StatusRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> pb.StatusResponse:
        async with self._asking(context) as job:
            return messages.encode_status(await resolve(job.status()))

    async def ReadLog(
        self, request: pb.ReadLogRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> AsyncIterator[pb.ReadLogResponse]:
        async with self._asking(context) as job:
            responses = list(messages.encode_log(await resolve(job.read_log(request.rank, request.whole))))
        for response in responses:
            yield response

    async def Events(
        self, request: pb.EventsRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> AsyncIterator[pb.EventsResponse]:
        if request.follow:
            async for entry in self._journal.follow():
                yield _encode_entry(entry)
        else:
            for entry in self._journal.entries():
                yield _encode_entry(entry)

    async def Inject(
        self, request: pb.InjectRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> pb.InjectResponse:
        if not self._allow_inject:
            refusal = "this job takes no faults; start it with `mulligan run --allow-inject`"
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, refusal)
        try:
            fault = messages.decode_fault(request.fault)
        except MulliganError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        async with self._asking(context) as job:
            await resolve(job.inject(fault))
        return pb.InjectResponse()

    # Shielded, because a client that hangs up must not leave the job half way through these.

    async def Checkpoint(
        self, request: pb.CheckpointRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> pb.CheckpointResponse:
        async with self._asking(context) as job:
            return pb.CheckpointResponse(**await _shield(job.checkpoint(request.suspend)))

    async def Migrate(
        self, request: pb.MigrateRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> pb.MigrateResponse:
        async with self._asking(context) as job:
            gpu = request.gpu if request.HasField("gpu") else None
            return pb.MigrateResponse(**await _shield(job.migrate(request.rank, gpu)))

    async def MigrateNode(
        self, request: pb.MigrateNodeRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> pb.MigrateNodeResponse:
        async with self._asking(context) as job:
            rank = request.rank if request.HasField("rank") else None
            return pb.MigrateNodeResponse(**await _shield(job.migrate_node(request.node, rank)))

    @contextlib.asynccontextmanager
    async def _asking(self, context: "grpc.aio.ServicerContext[Any, Any]") -> AsyncIterator[ServedJob]:
        """Failures go to the client alone: looking at a job must not end it, or write to its terminal."""
        if self._job is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the job is ending")
        try:
            yield self._job
        except MulliganError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except Exception as error:
            await context.abort(grpc.StatusCode.INTERNAL, f"internal error in the coordinator: {error!r}")


async def resolve(result: Result | Awaitable[Result]) -> Result:
    return await result if inspect.isawaitable(result) else result


def _handler(method: MethodDescriptor, serve: Callable[..., Any]) -> "grpc.RpcMethodHandler[Any, Any]":
    """It parses the request itself, since gRPC takes a malformed one for the server's own failure."""

    async def parse(data: bytes, context: "grpc.aio.ServicerContext[Any, Any]") -> Any:
        try:
            return getattr(pb, method.input_type.name).FromString(data)
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"this is no {method.input_type.name}")

    async def one(data: bytes, context: "grpc.aio.ServicerContext[Any, Any]") -> Any:
        return (await serve(await parse(data, context), context)).SerializeToString()

    async def many(data: bytes, context: "grpc.aio.ServicerContext[Any, Any]") -> AsyncIterator[bytes]:
        async for response in serve(await parse(data, context), context):
            yield response.SerializeToString()

    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(many)
    return grpc.unary_unary_rpc_method_handler(one)


def _shield(work: Coroutine[None, None, Mapping[str, Any]]) -> Awaitable[Mapping[str, Any]]:
    task = asyncio.create_task(work)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())  # if nobody is left to hear it
    return asyncio.shield(task)


def _encode_entry(entry: Entry) -> pb.EventsResponse:
    return pb.EventsResponse(event=entry["event"], time=entry["time"], json=json.dumps(entry))
