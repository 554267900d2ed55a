"""Which processes of a node are ranks, and which only help: loader workers, evaluators, a launching parent.

A helper inherits its rank's variables, and a rank may be another process's child. So what a process does
decides: whether it communicates with peers, and whether it trains. No I/O.
"""

from collections.abc import Callable, Collection

from mulligan.protocol.trainer import Trainer

AreLinked = Callable[[Trainer, Trainer], bool]
"""Whether communicators tie the two together."""


def is_helper(trainer: Trainer, neighbours: Collection[Trainer], are_linked: AreLinked) -> bool:
    """`neighbours` are the living trainers of its node."""
    origin = trainer.origin
    if origin.is_loader_worker or (origin.inherits_rank and not _acts_as_rank(trainer, trainer.world_size)):
        return True
    others = (each for each in neighbours if each is not trainer and not each.origin.is_loader_worker)
    return any(_gives_way(trainer, other, are_linked) for other in others)


def rank_helped_by(helper: Trainer, neighbours: Collection[Trainer]) -> Trainer | None:
    """Its nearest ancestor that is a rank, or else the rank whose variables it has."""
    ranks = {each.pid: each for each in neighbours if not each.is_helper}
    namesake = next((each for each in ranks.values() if helper.is_named and each.rank == helper.rank), None)
    return next((ranks[pid] for pid in helper.origin.ancestors if pid in ranks), namesake)


def has_peers(trainer: Trainer) -> bool:
    return any(join.size > 1 for join in trainer.communicators.values())


def _has_trained(trainer: Trainer) -> bool:
    return trainer.shared.steps_logged > 0


def _acts_as_rank(trainer: Trainer, world_size: int | None) -> bool:
    """One of several ranks has peers. Training alone may be a helper's work."""
    return has_peers(trainer) or (_has_trained(trainer) and (world_size or 1) == 1)


def _gives_way(trainer: Trainer, other: Trainer, are_linked: AreLinked) -> bool:
    if other.pid in trainer.origin.ancestors:
        if has_peers(trainer) and has_peers(other):  # as when rank 0 starts the other ranks
            return not are_linked(trainer, other)
        return not _displaces(trainer, other)
    if has_peers(trainer) or other.is_helper:
        return False
    if trainer.pid in other.origin.ancestors:
        return _displaces(other, trainer)
    if trainer.is_named:
        return other.is_named and other.rank == trainer.rank and _claim(other) > _claim(trainer)
    return other.is_named or _has_trained(other) > _has_trained(trainer)


def _displaces(child: Trainer, ancestor: Trainer) -> bool:
    """Whether the ancestor has only launched it, though the ancestor uses a GPU too."""
    if has_peers(ancestor):
        return False
    if _has_trained(ancestor):
        return has_peers(child) and _has_trained(child)
    return _acts_as_rank(child, ancestor.world_size) or child.is_named > ancestor.is_named


def _claim(trainer: Trainer) -> tuple[bool, bool, int]:
    """To a rank that two unrelated processes have been given."""
    return has_peers(trainer), _has_trained(trainer), -trainer.number
