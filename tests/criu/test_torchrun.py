"""Two nodes of torchrun, whose ranks use Gloo and the store all the time."""

import sys
from pathlib import Path

import pytest

from mulligan.criu.tcp.reconnect import redirect
from mulligan.protocol.routes import Endpoint
from tests.criu.protocol import checkpoint, keepers, move, restore, together
from tests.criu.test_torch import PRELOAD
from tests.harness.tiers import variation

pytestmark = variation

RENDEZVOUS = {
    "static": "--master-addr=host0 --master-port=29500 --node-rank={node}",
    # The agents' heartbeats go through the store too.
    "c10d": "--rdzv-backend=c10d --rdzv-endpoint=host0:29400 --rdzv-id=job --rdzv-conf=keep_alive_interval=1",
}


class Nodes:
    """The keepers of nodes 0 and 1, and of a spare host."""

    def __init__(self, everyone, folder, rendezvous):
        *self.keepers, self.spare = everyone
        self._folder = folder
        self._first_hosts = [keeper.host for keeper in self.keepers]
        for node, keeper in enumerate(self.keepers):
            options = ["--nnodes=2", *RENDEZVOUS[rendezvous].format(node=node).split()]
            script = str(Path(__file__).with_name("reducer.py"))
            command = [sys.executable, "-m", "torch.distributed.run", *options, script]
            keeper.start(PRELOAD | {"MULLIGAN_JOB_DIR": str(folder), "OMP_NUM_THREADS": "1"})
            keeper.ask(f"torchrun = subprocess.Popen({command}, bufsize=0, stdin=-1, stdout=-1)")
        assert self.count() == 1

    def count(self, order=b"c"):
        """Each rank adds one to its number in the store."""
        self.keepers[0].ask(f"torchrun.stdin.write({order})")
        code = "int(next(line for line in torchrun.stdout if line.strip().isdigit()))"
        first, second = (keeper.ask(code) for keeper in self.keepers)
        assert first == second
        return first

    def count_over_new_connections(self):
        table = {}
        for keeper, first in zip(self.keepers, self._first_hosts, strict=True):
            keeper.standstill()
            ports = [listener.port for listener in keeper.survey().listeners]
            keeper.leave()
            table |= {Endpoint(first.address, port): keeper.host.address for port in ports}
        redirect(self._folder, table)
        return self.count(b"n")

    def exchange(self, node):
        self.keepers[node], self.spare = self.spare, self.keepers[node]

    def finish(self):
        self.keepers[0].ask("torchrun.stdin.write(b'q')")
        assert [keeper.ask("torchrun.wait()") for keeper in self.keepers] == [0, 0]


@pytest.fixture(params=RENDEZVOUS)
def nodes(request, criu, tmp_path_factory, tmp_path):
    with keepers(criu, tmp_path_factory, [0, 1, 2]) as everyone:
        yield Nodes(everyone, tmp_path, request.param)


def test_a_job_rewinds_in_place_and_with_either_node_on_another_host(nodes):
    saved = checkpoint(nodes.keepers)
    dumped = list(nodes.keepers)
    assert nodes.count() == 2
    for replaced in (None, 1, 0):
        together("crash", nodes.keepers)
        if replaced is not None:
            nodes.exchange(replaced)
        restore(saved, dict(zip(dumped, nodes.keepers, strict=True)))
        assert nodes.count() == 2
    assert nodes.count_over_new_connections() == 3
    nodes.finish()


def test_either_node_moves_while_the_other_stands_still(nodes):
    for node, count in ((0, 2), (1, 4)):
        move(nodes.keepers[node], nodes.spare, nodes.keepers[1 - node])
        nodes.exchange(node)
        assert nodes.count() == count
        assert nodes.count_over_new_connections() == count + 1
    restore(checkpoint(nodes.keepers, "kill"), {})
    assert nodes.count() == 6
    nodes.finish()
