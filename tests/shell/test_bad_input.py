"""Requests and journals that nothing of Mulligan's would have written."""

import contextlib
import json
import math
import random

import grpc
import pytest

from mulligan import job_folder
from mulligan.cli import observe
from mulligan.errors import MulliganError
from mulligan.rpc import coordinator_pb2 as pb
from mulligan.rpc.client import Client

from .conftest import TIMEOUT

JUNK = None, -1, 1e999, math.nan, 10**400, "", "\x1b[2J", "\ud800", [], [None, "x"], {}, {"a": []}, True


def mutated(dice, data):
    data = bytearray(data)
    for _ in range(dice.randint(1, 4)):
        at = dice.randint(0, len(data))
        data[at : at + dice.randint(0, 3)] = dice.randbytes(dice.randint(0, 3))
    return bytes(data)


def test_malformed_and_oversized_requests_are_refused_and_the_job_goes_on(node):
    job, dice = node.start_job(flags=["--allow-inject"]), random.Random(0)
    folder = job_folder.find(node.job_dir)
    Client(folder).status()
    samples = {
        "Status": pb.StatusRequest(),
        "ReadLog": pb.ReadLogRequest(rank=2**40, whole=True),
        "Inject": pb.InjectRequest(fault=pb.Fault(kind="kill", rank=7, step=2**50, phase="forward")),
    }
    with folder.address() as address, grpc.insecure_channel(address) as channel:

        def code_of(method, request):
            try:
                list(channel.unary_stream(f"/mulligan.v1.Coordinator/{method}")(request, timeout=TIMEOUT))
            except grpc.RpcError as error:
                return error.code().name
            return "OK"

        for method, sample in samples.items():
            codes = {code_of(method, mutated(dice, sample.SerializeToString())) for _ in range(150)}
            assert "INVALID_ARGUMENT" in codes and codes <= {"OK", "INVALID_ARGUMENT", "FAILED_PRECONDITION"}
        for method in pb.DESCRIPTOR.services_by_name["Coordinator"].methods_by_name:
            assert code_of(method, b"\xff") == "INVALID_ARGUMENT"
            assert code_of(method, bytes(65 << 10)) == "RESOURCE_EXHAUSTED"
        assert code_of("Reboot", b"") == "UNIMPLEMENTED"
    assert Client(folder).status()["state"] == "running"
    assert job.communicate(timeout=TIMEOUT) == ("", "") and job.returncode == 0


def test_a_damaged_journal_is_shown_or_refused(node, capsys):
    node.start_job().communicate()
    path, dice = node.job_dir / "journal.jsonl", random.Random(0)
    extra = [{"event": "checkpoint", "time": 1, "step": 3}, {"event": "stopped", "time": 2, "reason": "none"}]
    whole = [*path.read_text().splitlines(), *map(json.dumps, extra)]
    for _ in range(200):
        entries = list(map(json.loads, whole))
        for entry in dice.sample(entries, 3):
            field = dice.choice(list(entry))
            entry.update({field: dice.choice(JUNK)}) if dice.random() < 0.8 else entry.pop(field)
        text = "".join(json.dumps(entry) + "\n" for entry in entries).encode()
        path.write_bytes(mutated(dice, text) + b"\n" + b"[" * 100_000 + b'\n{"event": "last", "time": 5}')
        with contextlib.suppress(MulliganError):
            observe.status(node.job_dir)
            observe.events(node.job_dir)
            shown = capsys.readouterr().out
            assert shown.startswith("finished") and shown.split()[-1] == "last" and "\x1b" not in shown
    path.write_text('{"event": "started", "time": 0, "format": "one"}\n')
    with pytest.raises(MulliganError, match="format one"):
        observe.events(node.job_dir)
