"""Serves a job's status and the sums of its journal to Prometheus."""

import asyncio
import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from mulligan.errors import MulliganError
from mulligan.job.history import number
from mulligan.job.journal import Entry, Journal

_ANSWER_SECONDS = 10.0
_RANK_GAUGES = {
    "step": "The running step.",
    "log_bytes": "The size of the log that is kept.",
    "private_bytes": "Device memory that is copied to the host at each step.",
    "snapshot_bytes": "The size of the newest snapshot.",
    "snapshot_step": "The step of the newest snapshot.",
    "snapshot_stall_seconds": "For how long the newest snapshot held up the device.",
    "slowness": "For a straggler, how many times as long as its peers' its GPU takes.",
}
_RANK_COUNTERS = {"calls": "Logged calls.", "round_trips": "Calls that waited for the proxy."}
_SUMS = (
    ("recovery_seconds", "Time spent in recoveries.", "recovered", "seconds"),
    ("steps_replayed", "Steps that recoveries have redone.", "recovered", "steps_replayed"),
    (
        "checkpoint_stall_seconds",
        "Time for which checkpoints held up the job.",
        "checkpoint",
        "stall_seconds",
    ),
)


def serve(address: str, status: Callable[[], Mapping[str, Any]], journal: Journal) -> None:
    """From threads that end with the process. `status` is called on the running event loop."""
    host, _, port = address.rpartition(":")
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Job(status, journal))
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise MulliganError(f"cannot serve metrics at {address}: {cause}; change --metrics") from None
    # A scraper that hangs up is nothing to tell the job's terminal.
    server.handle_error = lambda *_: None  # type: ignore[method-assign]
    journal.write("metrics", address=f"{host}:{server.server_port}")


class _Job(Collector):
    def __init__(self, status: Callable[[], Mapping[str, Any]], journal: Journal) -> None:
        self._status, self._journal, self._loop = status, journal, asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        async def ask() -> Mapping[str, Any]:
            return self._status()

        status = asyncio.run_coroutine_threadsafe(ask(), self._loop).result(_ANSWER_SECONDS)
        yield from _of_status(status)
        if status.get("nodes"):
            yield from _of_nodes(status)
        yield from _of_journal(self._journal.entries())


def _of_status(status: Mapping[str, Any]) -> Iterator[Metric]:
    state = GaugeMetricFamily("mulligan_state", "1 for the job's state.", labels=["state"])
    for name in ("starting", "running", "recovering"):
        state.add_metric([name], status["state"] == name)
    yield state
    if (step := status.get("checkpoint_step")) is not None:
        yield GaugeMetricFamily("mulligan_checkpoint_step", "The step of the newest checkpoint.", step)

    ranks = {str(rank["rank"]): rank for rank in status["ranks"]}
    protection = GaugeMetricFamily(
        "mulligan_rank_protection",
        "1 for the source that would serve.",
        labels=["rank", "gpu_uuid", "source"],
    )
    for name, rank in ranks.items():
        for source in ("peer", "memory", "disk", "none"):
            protection.add_metric([name, rank["gpu_uuid"], source], rank["protection"] == source)
    yield protection
    for kind, fields in ((GaugeMetricFamily, _RANK_GAUGES), (CounterMetricFamily, _RANK_COUNTERS)):
        for field, meaning in fields.items():
            family = kind(f"mulligan_rank_{field}", meaning, labels=["rank"])
            for name, rank in ranks.items():
                if rank.get(field) is not None:
                    family.add_metric([name], rank[field])
            yield family


def _of_nodes(status: Mapping[str, Any]) -> Iterator[Metric]:
    states = GaugeMetricFamily("mulligan_node_state", "1 for the node's state.", labels=["node", "state"])
    copies = GaugeMetricFamily(
        "mulligan_node_buddy_step", "The step of its checkpoint in another node's memory.", labels=["node"]
    )
    places = GaugeMetricFamily("mulligan_rank_node", "1 for the rank's node.", labels=["rank", "node"])
    for node in status["nodes"]:
        for state in ("running", "spare", "retired", "silent"):
            states.add_metric([node["name"], state], node["state"] == state)
        if node["buddy_step"] is not None:
            copies.add_metric([node["name"]], node["buddy_step"])
    for rank in status["ranks"]:
        places.add_metric([str(rank["rank"]), rank["node"]], 1)
    yield from (states, copies, places)


def _of_journal(entries: Sequence[Entry]) -> Iterator[Metric]:
    def count(name: str, meaning: str, counted: Sequence[Entry], *labels: str) -> Metric:
        family = CounterMetricFamily(f"mulligan_{name}", meaning, labels=labels)
        tally = collections.Counter(tuple(str(each.get(label)) for label in labels) for each in counted)
        for values, times in tally.items():
            family.add_metric(values, times)
        return family

    recoveries = [entry for entry in entries if entry["event"] == "recovered"]
    yield count("events", "Entries of the journal.", entries, "event")
    yield count("recoveries", "Recoveries.", recoveries, "fault", "source")
    for name, meaning, event, field in _SUMS:
        total = sum(number(entry.get(field)) for entry in entries if entry["event"] == event)
        yield CounterMetricFamily(f"mulligan_{name}", meaning, total)
