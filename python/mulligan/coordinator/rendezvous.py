"""Brings the members of a communicator together. A unique id works once, so each build gets a new one."""

from collections.abc import Collection

from mulligan.protocol.messages import Join, Joined

_NO_COLOR = -1


class Rendezvous:
    def __init__(self) -> None:
        self.pending: dict[str, dict[int, Join]] = {}
        """Those that have come, by the communicator's name and their number."""

    def join(self, trainer: int, join: Join) -> dict[int, Joined]:
        """The replies for all members, once the last has come."""
        members = self.pending.setdefault(join.name, {})
        members[trainer] = join
        if len(members) < join.size:
            return {}
        del self.pending[join.name]
        if join.split:
            return {member: _split(each, members.values()) for member, each in members.items()}
        unique_id = b"".join(each.unique_id for each in sorted(members.values(), key=lambda each: each.rank))
        return {
            member: Joined(each.name, each.rank, each.size, unique_id) for member, each in members.items()
        }

    def withdraw(self, trainers: Collection[int]) -> None:
        for name, members in list(self.pending.items()):
            self.pending[name] = {member: join for member, join in members.items() if member not in trainers}
            if not self.pending[name]:
                del self.pending[name]


def _split(join: Join, everyone: Collection[Join]) -> Joined:
    """As NCCL orders it: by key, then by rank in the parent."""
    assert join.split
    color, key = join.split
    if color == _NO_COLOR:
        return Joined("", 0, 0, b"")
    order = sorted((each.split[1], each.rank) for each in everyone if each.split and each.split[0] == color)
    return Joined(f"{join.name}:{color}", order.index((key, join.rank)), len(order), b"")
