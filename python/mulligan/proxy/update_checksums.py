"""The checksums and the private copy on either side of an update that the gate holds.

They are queued behind the job's own work, so that the device does not wait for the host to ask for them.
"""

from mulligan._native import lib
from mulligan.protocol import messages
from mulligan.protocol.points import Point
from mulligan.proxy import vendor
from mulligan.proxy.context import Context
from mulligan.proxy.device_kernels import Tally
from mulligan.proxy.updates import MemoryMap
from mulligan.proxy.vendor import state


def _queue(*tallies: Tally) -> None:
    for device in {device for tally in tallies for device in tally.devices}:
        vendor.follow_streams(device)
    for tally in tallies:
        tally.queue()


class UpdateChecksums:
    """Each `queue` method has a `read` method, for when the service streams have finished."""

    def __init__(self, context: Context) -> None:
        self._stores, self._weight_monitor = context.private_stores, context.weight_monitor
        self._weights, self._before, self._after = (context.device_kernels.tally() for _ in range(3))
        self._shape = 0

    def queue_inputs(self, point: Point, memory_map: MemoryMap) -> None:
        """The cursor is at the update's begin mark."""
        self._weights.plan(point.replicated)
        self._before.plan(point.saved + memory_map.inputs)
        _queue(self._before, self._weights)
        self._stores[point.store].save(point.saved)
        self._after.plan(point.saved)
        self._shape = lib.mg_update_shape(state.cursor, point.position)

    def read_inputs(self, point: Point, memory_map: MemoryMap) -> messages.Arrived:
        sums, saved, weights = self._before.read(), len(point.saved), self._weights.read()
        mark = self._weight_monitor.found(point.step - 1, point.replicated, weights)
        if not (memory_map.settings and self._shape):
            return messages.Arrived(sums[:saved], None, mark)
        inputs = memory_map.settings, self._shape, weights, sums[saved:]
        return messages.Arrived(sums[:saved], hash(inputs), mark)

    def queue_results(self) -> None:
        _queue(self._after, self._weights)

    def read_results(
        self, point: Point, memory_map: MemoryMap
    ) -> tuple[tuple[int, ...], tuple[int, ...], messages.Mark | None]:
        """The checksums of the replicated blocks and of the private ones, and what they say of the step."""
        sums, saved = self._weights.read(), self._after.read()
        return (
            sums,
            saved,
            self._weight_monitor.left(point.step - 1, memory_map, sums, saved, self._weights.has_nan()),
        )
