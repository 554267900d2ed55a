"""Brings the members of a communicator together. A unique id works once, so each build gets a new one."""

from collections import defaultdict
from collections.abc import Collection, Mapping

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
            return _split(join.name, members)
        unique_id = b"".join(each.unique_id for each in sorted(members.values(), key=lambda each: each.rank))
        return {
            member: Joined(each.name, each.rank, each.size, unique_id) for member, each in members.items()
        }

    def withdraw(self, trainers: Collection[int]) -> None:
        for name, members in list(self.pending.items()):
            self.pending[name] = {member: join for member, join in members.items() if member not in trainers}
            if not self.pending[name]:
                del self.pending[name]


def _split(name: str, members: Mapping[int, Join]) -> dict[int, Joined]:
    """As NCCL orders each color: by key, then by rank in the parent."""
    colors = defaultdict[int, list[tuple[int, int, int]]](list)
    for member, join in members.items():
        assert join.split
        color, key = join.split
        colors[color].append((key, join.rank, member))
    replies = {member: Joined("", 0, 0, b"") for _, _, member in colors.pop(_NO_COLOR, ())}
    for color, places in colors.items():
        for rank, (_, _, member) in enumerate(sorted(places)):
            replies[member] = Joined(f"{name}:{color}", rank, len(places), b"")
    return replies
