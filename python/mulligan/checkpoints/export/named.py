"""State dicts as `torch.distributed.checkpoint` has them: one of each kind, keyed by parameter names."""

from typing import Any, TypeVar

from mulligan.errors import MulliganError

Entry = TypeVar("Entry")


def _name(model: int, name: str, models: int) -> str:
    return f"{model}.{name}" if models > 1 else name


def one_model(models: list[dict[str, Entry]]) -> list[dict[str, Entry]]:
    """Several become a ModuleList."""
    return [{_name(n, name, len(models)): own[name] for n, own in enumerate(models) for name in own}]


def one_optimizer(
    optimizers: list[dict[str, Any]], described: list[dict[str, Any]], models: int
) -> list[dict[str, Any]]:
    state: dict[Any, Any] = {}
    groups = []
    for optimizer, description in zip(optimizers, described, strict=True):
        names = dict(enumerate(_name(model, name, models) for model, name in description["parameters"]))
        own = {names.get(key, key): value for key, value in optimizer["state"].items()}
        if state.keys() & own.keys():
            raise MulliganError(
                f"two optimizers keep state for {min(map(str, state.keys() & own.keys()))}, and a distributed"
                " checkpoint has room for one; choose another --format"
            )
        state |= own
        for group in optimizer["param_groups"]:
            groups.append(group | {"params": [names[position] for position in group["params"]]})
    return [{"state": state, "param_groups": groups}]


def join_stages(stages: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The optimizers of a pipeline make one, if they have the same groups and no parameter in common."""
    settings = [[group | {"params": None} for group in stage["param_groups"]] for stage in stages]
    names = [name for stage in stages for group in stage["param_groups"] for name in group["params"]]
    if any(each != settings[0] for each in settings) or len(set(names)) < len(names):
        return None
    groups = [
        group | {"params": [name for stage in stages for name in stage["param_groups"][number]["params"]]}
        for number, group in enumerate(settings[0])
    ]
    return {"state": {k: v for stage in stages for k, v in stage["state"].items()}, "param_groups": groups}
