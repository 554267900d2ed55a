"""Looks at a trainer and its workers on the host: whether they work, and their Python stacks."""

import asyncio
import contextlib
import re
from collections.abc import Mapping

from mulligan._native import lib
from mulligan.agent.trainer import LocalTrainer
from mulligan.host import linux, processes
from mulligan.protocol import orders
from mulligan.protocol.trainer import owes_progress

_THREAD = "mulligan-stacks"  # in proxy/shim/stacks.c
_ANSWER_SECONDS = 5.0
_MOST_PROCESSES, _MOST_CHARACTERS = 64, 16384
_IDLE_SHARE = 0.05  # of one core: threads that only poll stay below it
_STATES = {"R": "running", "D": "waiting in the kernel", "T": "stopped", "t": "stopped", "Z": "dead"}


class Stacks:
    def __init__(self, trainers: Mapping[int, LocalTrainer]) -> None:
        self._trainers = trainers
        self._answers: dict[int, asyncio.Future[str]] = {}

    async def measure(self, trainer: LocalTrainer, seconds: float) -> orders.HostActivity:
        before, positions = await self._family(trainer), self._helper_positions(trainer)
        await asyncio.sleep(seconds)
        after = await self._family(trainer)
        used = sum(each.cpu_seconds for each in after) - sum(each.cpu_seconds for each in before)
        helpers_work = positions != self._helper_positions(trainer) or None in positions
        return orders.HostActivity(abs(used) > _IDLE_SHARE * seconds or helpers_work)

    async def read(self, trainer: LocalTrainer) -> orders.Stacks:
        family = (await self._family(trainer))[:_MOST_PROCESSES]
        return orders.Stacks(tuple(await asyncio.gather(*map(self._stack_of, family))))

    def on_answer(self, pid: int, text: str) -> None:
        if answer := self._answers.pop(pid, None):
            answer.set_result(text)

    async def _family(self, trainer: LocalTrainer) -> list[processes.Process]:
        """It and its descendants, but for the ranks among them."""
        ranks = {each.pid for each in self._trainers.values() if each is not trainer and not each.is_helper}
        return await asyncio.to_thread(processes.tree_of, trainer.pid, ranks)

    def _helper_positions(self, trainer: LocalTrainer) -> list[int | None]:
        """None for one whose device is at work."""
        helpers = (each for each in self._trainers.values() if each.is_helper and each.alive)
        own = (each for each in helpers if trainer.pid in each.origin.ancestors)
        return [None if owes_progress(each) else each.shared.tail for each in own]

    async def _stack_of(self, process: processes.Process) -> orders.ProcessStack:
        pid, text = process.pid, ""
        if process.state not in "TtZ" and (thread := processes.thread_named(pid, _THREAD)):
            answer = self._answers.setdefault(pid, asyncio.get_running_loop().create_future())
            with contextlib.suppress(OSError):
                linux.signal_thread(pid, thread, lib.MG_STACKS_SIGNAL)
                await asyncio.wait([answer], timeout=_ANSWER_SECONDS)
            text = _tidy(answer.result()) if answer.done() else ""
        return orders.ProcessStack(pid, processes.name_of(pid), _STATES.get(process.state, "asleep"), text)


def _tidy(text: str) -> str:
    """Python lists the main thread last. Without the threads' ids, equal stacks are equal text."""
    listed = re.split(r"(?m)^(?:Current thread|Thread) 0x.*\n", text)[:0:-1]
    threads = listed[:1] + [frames for frames in listed[1:] if "File" in frames]  # not PyTorch's own
    titles = ["main thread", *(f"thread {number}" for number in range(2, len(threads) + 1))]
    parts = (f"{title}:\n{frames.rstrip()}" for title, frames in zip(titles, threads, strict=False))
    return "\n".join(parts)[:_MOST_CHARACTERS]
