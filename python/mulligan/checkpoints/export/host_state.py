"""Adds the state that lives on the host to a description, from the records of hooks/host_state.py.

The agent runs this. Checkpoints keep the result for ever, as the description's `host`. It is empty, or has:

    schedulers  [{name, state: value,
                  made: how often it was stepped between the last update and `state`,
                  lag: how many more calls the script was to make in that step,
                  is_in_doubt: whether it may have been about to make one, though it does not in every step}]
    settings    for each optimizer and group, [[key, value]] as those calls have left them; or []
    scalers     [{state: its state dict, before `update` unless `flags` is empty,
                  flags: [what `update` reads; not 0 for an overflow],
                  new_scale: what `update` was given, or null}]
    random      value
    skipped     how many steps the scaler has kept from updating

A scaler's number on the device is {"address": its address}.
"""

import marshal
import struct
from collections.abc import Callable
from typing import Any

from mulligan._native import lib
from mulligan.protocol.channel import Channel, DamagedLog, trailer

_ABSENT = "The schedulers, gradient scalers and random state are missing"

ReadCatalog = Callable[[int, int], bytes]


class _Missing(Exception):
    """Says what kind of thing could not be copied."""


def add(description: dict[str, Any], passed: bytes, channel: Channel, position: int) -> None:
    """For memory saved at a position. `passed` is the last record between the end mark and there, if any."""
    records, is_over = [], False
    is_own_pass = False  # an optimizer may step inside a backward pass, whose rest begins no new step
    try:
        for at, record in channel.records(position, channel.fields.tail):
            is_backward, is_state = bool(record.flags & lib.MG_BACKWARD), record.op == lib.MG_OP_host_state
            is_own_pass = is_backward and (is_own_pass or is_state)
            if is_over := record.op == lib.MG_OP_update_begin or (is_backward and not is_own_pass):
                break
            if is_state:
                records.append(trailer(channel.record(at, "host_state")))
    except DamagedLog:  # which may be why the job is being saved
        pass
    try:
        add_records(description, passed, records, is_over, channel.read_catalog)
    except (ValueError, TypeError, LookupError, EOFError):  # the weights are still worth saving
        description.setdefault("notes", []).append(f"{_ABSENT}: their record in the log is malformed.")


def add_records(
    description: dict[str, Any], passed: bytes, records: list[bytes], is_over: bool, read_catalog: ReadCatalog
) -> None:
    """`records` come after the memory was saved. `is_over` if the next step is known to have begun."""
    notes, description["host"] = description["notes"], {}
    if not (passed or records):
        notes.append(f"{_ABSENT}: the log has no record of them.")
        return
    # The device's memory goes with the first, and the end of the step with the last.
    first, last = marshal.loads(passed or records[0]), marshal.loads(records[-1] if records else passed)
    if reason := first.get("unavailable") or last.get("unavailable"):
        notes.append(f"{_ABSENT}: {reason}.")
        return
    # What a scheduler writes to the device after the save is lost, so such a one is given as it was then.
    source = first if any(each["is_on_device"] for each in last["schedulers"]) else last
    pairs = zip(source["schedulers"], last["schedulers"], strict=False)
    description["host"] = {
        "schedulers": [_scheduler(description, given, final, is_over) for given, final in pairs],
        "settings": [[_pairs(group, "", []) for group in groups] for groups in source["settings"]],
        "scalers": [_scaler(notes, *pair) for pair in zip(first["scalers"], last["scalers"], strict=True)],
        "random": _random(description, last["random"], read_catalog),
        "skipped": max((each["skipped"] for each in last["scalers"]), default=0),
    }
    if last["loaded_at"] is not None:
        notes.append(
            f'"step" counts from the start of this job, whose script loaded an optimizer\'s state when it had'
            f" taken {last['loaded_at']} steps. Add the steps before that yourself."
        )


def _scheduler(
    description: dict[str, Any], given: dict[str, Any], final: dict[str, Any], is_over: bool
) -> dict[str, Any]:
    name, made, usual = given["name"], final["made"], final["usual"]
    if not given["is_stock"]:
        description["notes"].append(f"{name} customises its state_dict(); the file has its plain attributes.")
    return {
        "name": name,
        "state": _value(given["state"], name, description["missing"]),
        "made": given["made"],
        "lag": (made if is_over else max(made, usual or 0)) - given["made"],
        "is_in_doubt": not is_over and not made and usual is None,
    }


def _scaler(notes: list[str], first: dict[str, Any], last: dict[str, Any]) -> dict[str, Any]:
    if "update" in first:
        return {"state": first["state"], "flags": [], "new_scale": None}
    has_overflowed, new_scale = last.get("update", (False, None))
    if isinstance(new_scale, tuple) or not first["is_stock"]:
        notes.append(
            "The script has its own way to update its gradient scaler. The file has PyTorch's result."
        )
        new_scale = None
    return {"state": first["state"], "flags": first["flags"] + [1.0] * has_overflowed, "new_scale": new_scale}


def _random(description: dict[str, Any], record: dict[str, Any], read_catalog: ReadCatalog) -> Any:
    states = {}
    for name, state in record["host"].items():
        try:
            states[name] = marshal.loads(state if isinstance(state, bytes) else read_catalog(*state))
        except DamagedLog:
            description["missing"].append([f"the {name} random generator", "a damaged entry of the log"])
    values: dict[str, Any] = {}
    if "python" in states:
        version, words, gauss = states["python"]
        values["python"] = "tuple", [version, ("tuple", words), gauss]
    if states.get("numpy"):
        key, *rest = states["numpy"]
        values["numpy"] = "tuple", ["MT19937", ("list", struct.unpack(f"{len(key) // 4}I", key)), *rest]
    elif "numpy" in states:
        values["numpy"] = "missing", "a bit generator other than MT19937"
    if "cpu" in states:
        values["cpu"] = states["cpu"]
    others = dict(record["gpus"])
    if record["gpu"] in others:
        values["cuda"] = others.pop(record["gpu"])
    if others:
        values["other_gpus"] = "dict", others
    return _value(("dict", values), "random", description["missing"])


def _value(value: Any, where: str, missing: list[list[str]]) -> Any:
    """From a value of hooks/state_values.py to one of a description."""
    if isinstance(value, float):
        return {"float": value.hex()}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if not isinstance(value, tuple):
        return value
    kind, content = value
    if kind == "missing":
        raise _Missing(content)
    if kind == "number":
        dtype, shape, number = content
        return {kind: {"dtype": dtype, "shape": shape, "value": _value(number, where, missing)}}
    if kind in ("list", "tuple"):
        return {kind: [_value(item, where, missing) for item in content]}
    return {kind: _pairs(content, where, missing)}


def _pairs(items: dict[Any, Any], where: str, missing: list[list[str]]) -> list[list[Any]]:
    pairs = []
    for key, item in items.items():
        try:
            pairs.append([key, _value(item, f"{where}[{key!r}]", missing)])
        except _Missing as kind:
            missing.append([f"{where}[{key!r}]", str(kind)])
    return pairs
