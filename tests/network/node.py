"""One end of a link between two test hosts. At each line of input, the dialer waits and lists all answers."""

import asyncio
import sys

from .stage import Note, staged, until

PORT = 7000


@staged
async def serve(stage):
    await stage.server(PORT, host="")
    await asyncio.to_thread(sys.stdin.read)


@staged
async def dial(stage):
    dialer = stage.dialer(PORT, host="host0")
    link = await dialer.link()
    answers = []
    while order := await asyncio.to_thread(sys.stdin.readline):
        if order.startswith("ask"):
            answers.append(asyncio.create_task(link.ask(Note(len(answers)))))
        if order.endswith("wait for answers\n"):
            await asyncio.wait(answers)
        else:
            await until(lambda: not link.is_connected)
        print(*(answer.result().number for answer in answers if answer.done()), flush=True)


if __name__ == "__main__":
    {"serve": serve, "dial": dial}[sys.argv[1]]()
