"""Converts between the service's messages and the plain dictionaries that both of its ends work with.

protobuf's own JSON mapping is not used: it writes 64-bit integers as strings.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from google.protobuf.message import Message

from mulligan import faults
from mulligan.rpc import coordinator_pb2 as pb

Record = dict[str, Any]
# Keeps a response far below gRPC's limit of 4 MiB, even with C++ kernel names of several kilobytes.
_RESPONSE_BYTES = 256 * 1024


def decode_status(response: pb.StatusResponse) -> Record:
    lists = {name: list(map(scalars, getattr(response, name))) for name in ("ranks", "helpers", "nodes")}
    return scalars(response) | lists


def encode_log(log: Mapping[str, Any]) -> Iterator[pb.ReadLogResponse]:
    figures = {name: value for name, value in log.items() if name != "calls"}
    response, size = pb.ReadLogResponse(**figures), 0
    for call in log["calls"]:
        if size > _RESPONSE_BYTES:
            yield response
            response, size = pb.ReadLogResponse(**figures), 0
        arguments = [pb.Argument(name=name, value=value) for name, value in call["arguments"].items()]
        size += response.calls.add(**{**call, "arguments": arguments}).ByteSize()
    yield response


def decode_log(responses: Iterable[pb.ReadLogResponse]) -> Record:
    figures: Record = {}
    calls = []
    for response in responses:
        figures = scalars(response)
        for call in response.calls:
            arguments = {argument.name: argument.value for argument in call.arguments}
            calls.append(scalars(call) | {"arguments": arguments})
    return figures | {"calls": calls}


def encode_fault(fault: faults.Fault) -> pb.Fault:
    return pb.Fault(kind=fault.kind, rank=fault.rank, step=fault.step, phase=fault.phase, call=fault.call)


def decode_fault(message: pb.Fault) -> faults.Fault:
    """Raises MulliganError for whatever the command line would refuse."""
    return faults.parse(str(faults.Fault(**scalars(message))))


def scalars(message: Message) -> Record:
    """Every field that is not itself a message: zeros as they are, and absent optional fields as None."""
    return {
        field.name: None
        if field.has_presence and not message.HasField(field.name)
        else getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
        if field.message_type is None
    }
