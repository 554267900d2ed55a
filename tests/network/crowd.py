"""What one server's many links cost: `python -m tests.network.crowd [LINKS]`.

CPU time is that of whole processes, with gRPC's threads and the kernel's work on loopback.
"""

import asyncio
import gc
import resource
import statistics
import sys
import time

from mulligan.network.links import Dialer, Server

from .stage import CODEC, CREDENTIALS, Note

PROCESSES, REPEATS, IDLE_SECONDS = 4, 5, 5
CALL, ANSWER, PLAN = (Note(number, bytes(100)) for number in range(3))


async def dial(port, count):
    """Prints a line whenever all its links have a plan. At each line of input, all answer unasked."""
    links, plans = [], 0

    def on_link(link):
        def on_message(note):
            nonlocal plans
            if note.number == CALL.number:
                link.send(ANSWER)
            elif (plans := plans + 1) % count == 0:
                print(flush=True)

        link.on_message = on_message
        links.append(link)

    dialers = [Dialer(CREDENTIALS, CODEC, f"127.0.0.1:{port}", on_link) for _ in range(count)]
    while await asyncio.to_thread(sys.stdin.readline):
        for link in links:
            link.send(ANSWER)
    attempts = sum(dialer._greeting.attempt for dialer in dialers)
    print(f"{attempts - count} more attempts than links", file=sys.stderr)


class Crowd:
    def __init__(self, count):
        self.count, self.links, self.children = count, [], []
        self._events, self._all = 0, asyncio.Event()

    def on_link(self, link):
        self.links.append(link)
        link.on_message = self._count
        self._count(None)

    def _count(self, _):
        self._events += 1
        if self._events % self.count == 0:
            self._all.set()

    async def from_all(self):
        await self._all.wait()
        self._all.clear()

    async def idle(self):
        await asyncio.sleep(IDLE_SECONDS)

    async def down(self):
        for link in self.links:
            link.send(PLAN)
        for child in self.children:
            await child.stdout.readline()

    async def up(self):
        for child in self.children:
            child.stdin.write(b"\n")
        await self.from_all()

    async def round(self):
        call = CODEC.pack(CALL)
        for link in self.links:
            link.send(call)
        await self.from_all()
        await self.down()

    def clocks(self):
        # The number that clock_getcpuclockid(3) gives.
        dialers = sum(time.clock_gettime(~child.pid << 3 | 2) for child in self.children)
        return time.monotonic(), time.process_time(), time.thread_time(), dialers

    async def measure(self, phase, repeats):
        rows = []
        for _ in range(repeats):
            before = self.clocks()
            await phase()
            rows.append([after - start for after, start in zip(self.clocks(), before, strict=True)])
        walls, *cpus = zip(*rows, strict=True)
        server, loop, dialers = (statistics.median(cpu) / self.count * 1e6 for cpu in cpus)
        print(
            f"{phase.__name__:8} {statistics.median(walls):5.2f} s ({min(walls):.2f} to {max(walls):.2f});"
            f" CPU µs per link: server {server:4.0f} (its loop {loop:3.0f}), dialers {dialers:4.0f}",
            flush=True,
        )


async def serve(count):
    crowd = Crowd(count)
    server = Server(CREDENTIALS, CODEC, crowd.on_link)
    port = await server.start("127.0.0.1", 0)
    command = [sys.executable, "-m", __spec__.name, str(port), str(count // PROCESSES)]
    try:
        for _ in range(PROCESSES):
            pipe = asyncio.subprocess.PIPE
            crowd.children.append(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe))
        await crowd.measure(crowd.from_all, 1)
        await crowd.round()
        await crowd.measure(crowd.idle, 1)
        for phase in (crowd.down, crowd.up, crowd.round):
            await crowd.measure(phase, REPEATS)
    finally:
        for child in crowd.children:
            child.stdin.close()
        for child in crowd.children:
            await child.wait()
        await server.stop()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # Every link's pending read outlives the young generations, and would set off full collections.
    gc.set_threshold(100_000)
    numbers = [int(word) for word in sys.argv[1:]] or [4096]
    asyncio.run((serve if len(numbers) == 1 else dial)(*numbers))
