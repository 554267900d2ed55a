"""What becomes of the messages that a proxy has sent just before a freeze."""

import asyncio
import os
import socket
from types import SimpleNamespace

from mulligan.agent.proxy_process import ProxyProcess
from mulligan.faults import FaultKind
from mulligan.protocol import messages, wire
from mulligan.protocol.pool import NO_FILE, Pool

CHOSE, UNPINNED = messages.Chose(b"problem", b"algorithm"), messages.Unpinned("no memory")
SEALED, FAILED = messages.Sealed(8, (1,)), messages.Failed(FaultKind.NCCL, "a peer has gone")


def test_the_agent_gets_its_own_messages_and_the_faults_and_the_freeze_gets_the_rest():
    async def freeze(ours, theirs, file):
        to_agent = []
        start = messages.Start(
            {}, file, file, file, file, (file, file), Pool(file, NO_FILE), file, False, {}, kept_messages=file
        )
        standby = SimpleNamespace(process=SimpleNamespace(pid=0), socket=ours)
        proxy = ProxyProcess(standby, start, lambda *sent: to_agent.append(sent), lambda: None)
        theirs.sendall(b"".join(wire.frame(each, 3) for each in (CHOSE, SEALED, UNPINNED, FAILED)))
        assert list(proxy.unheard()) == [(3, SEALED)]
        assert to_agent == [(3, CHOSE), (3, UNPINNED)]
        await asyncio.sleep(0)
        assert to_agent[2:] == [(3, FAILED)]

    ours, theirs = socket.socketpair()
    with ours, theirs, open(os.devnull) as file:
        asyncio.run(freeze(ours, theirs, file.fileno()))
