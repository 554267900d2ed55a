"""Brings the ranks from their last update to the end of its step. host_state.py describes what is read."""

import struct
from collections.abc import Mapping
from typing import Any

import torch

from mulligan.checkpoints.export.tensors import RankTensors


def with_final_settings(ranks: Mapping[int, RankTensors]) -> dict[int, RankTensors]:
    """The ranks with the learning rates, and so on, that their schedulers have set since the update.

    One rank's host may have got further than another's, as when rank 0 alone waits to print its loss. If both
    made the same update, the one that is behind is given the other's schedulers.
    """
    furthest: dict[str, dict[str, Any]] = {}
    for saved in ranks.values():
        if host := saved.description.get("host"):
            kind = _kind(saved.description)
            furthest[kind] = max(furthest.get(kind, host), host, key=_progress)
    final = {}
    for rank, saved in ranks.items():
        description = saved.description
        host, ahead = description.get("host", {}), furthest.get(_kind(description))
        if ahead and (not host or _progress(host) < _progress(ahead)):
            host = host | {"schedulers": ahead["schedulers"], "settings": ahead["settings"]}
        optimizers = list(description["optimizers"])
        for number, groups in enumerate(host.get("settings", [])[: len(optimizers)]):
            optimizers[number] = _with_settings(optimizers[number], groups)
        final[rank] = saved._replace(description=description | {"host": host, "optimizers": optimizers})
    return final


def _kind(description: dict[str, Any]) -> str:
    return repr([(each["parameters"], each["param_groups"]) for each in description["optimizers"]])


def _progress(host: dict[str, Any]) -> tuple[int, int]:
    schedulers = host["schedulers"]
    return sum(each["made"] for each in schedulers), -sum(e["lag"] + e["is_in_doubt"] for e in schedulers)


def _with_settings(optimizer: dict[str, Any], groups: list[list[Any]]) -> dict[str, Any]:
    # A group that the script has added since is not described.
    pairs = zip(optimizer["param_groups"]["list"], groups, strict=False)
    updated = [{"dict": list(map(list, dict([*old["dict"], *new]).items()))} for old, new in pairs]
    return optimizer | {"param_groups": {"list": updated}}


def scaler_state(saved: RankTensors, scaler: dict[str, Any]) -> dict[str, Any]:
    """Its state dict. The device's memory is from before its `update`, which is therefore made here."""

    def number(value: Any, layout: str) -> Any:
        return struct.unpack(layout, saved.read(value["address"], 4))[0] if isinstance(value, dict) else value

    if not (state := scaler["state"]):
        return {}
    scale = torch.tensor(number(state["scale"], "f"), dtype=torch.float32)
    tracker = torch.tensor(number(state["_growth_tracker"], "i"), dtype=torch.int32)
    if scaler["new_scale"] is not None:
        scale.fill_(scaler["new_scale"])
    elif scaler["flags"]:
        overflow = torch.tensor(float(any(number(flag, "f") for flag in scaler["flags"])))
        rule = state["growth_factor"], state["backoff_factor"], state["growth_interval"]
        torch._amp_update_scale_(scale, tracker, overflow, *rule)
    return {**state, "scale": scale.item(), "_growth_tracker": tracker.item()}


def scheduler_notes(schedulers: list[dict[str, Any]]) -> list[str]:
    notes = []
    for each in schedulers:
        if each["lag"]:
            notes.append(
                f"The file has {each['name']} and the learning rate from before the last step's"
                ' scheduler.step(). After loading, make as many such calls as "scheduler_lag" says.'
            )
        elif each["is_in_doubt"]:
            notes.append(
                f"{each['name']} has not been stepped since the last update. If the script was about to do"
                " that, as at the end of an epoch, do it after loading."
            )
    return notes
