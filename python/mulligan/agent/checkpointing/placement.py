"""Which GPUs a checkpoint's trainers get when it is resumed. No I/O."""

from collections.abc import Collection, Mapping, Sequence

from mulligan.errors import MulliganError


def assign(used: Mapping[int, str], healthy: Mapping[int, str], suspects: Collection[int]) -> dict[int, int]:
    """From old indices to new. Both mappings give each GPU's model, or "" if that is not known.

    A GPU keeps its index where it can. One that failed before is taken only if there is no other.
    """
    if len(healthy) < len(used):
        raise MulliganError(f"the job needs {len(used)} GPUs, and {len(healthy)} healthy ones are visible")
    assigned: dict[int, int] = {}
    for suspects_too, any_index in ((False, False), (False, True), (True, False), (True, True)):
        for old in sorted(used.keys() - assigned.keys()):
            fitting = (
                new
                for new, model in healthy.items()
                if new not in assigned.values() and (any_index or new == old)
                if (suspects_too or new not in suspects) and (model == used[old] or not (model and used[old]))
            )
            if (new := next(fitting, None)) is not None:
                assigned[old] = new
    for old in used.keys() - assigned.keys():
        others = ", ".join(sorted(set(healthy.values())))
        raise MulliganError(f"the job chose its kernels for a {used[old]}, and none is left among: {others}")
    return assigned


def line_up(old: Sequence[int], used: Mapping[int, int], healthy: Sequence[int]) -> list[int]:
    """A trainer's GPUs by device number. The numbers of those that it uses are in its log, and must stay."""
    needed = max(map(old.index, used)) + 1
    if len(healthy) < needed:
        raise MulliganError(f"a rank uses device {needed - 1}, so it must see {needed} healthy GPUs")
    slots = old[: len(healthy)]
    kept = {gpu: gpu for gpu in slots if gpu in healthy and gpu not in used.values()} | dict(used)
    fillers = (gpu for gpu in healthy if gpu not in kept.values())
    return [kept[gpu] if gpu in kept else next(fillers) for gpu in slots]
