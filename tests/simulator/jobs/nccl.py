"""Scenarios for NCCL. Each runs in a process of its own, with a non-blocking communicator per GPU."""

import os
import signal
import subprocess
import sys
from array import array
from ctypes import byref, c_float, c_int, c_void_p

import vendor as v
from vendor import call, download, status, upload

INT32, UINT32, FLOAT32 = 2, 3, 7
SUM, PRODUCT, MAX, MIN, AVERAGE = range(5)


def communicators(size):
    identity = v.unique_id()
    made = [v.join(identity, rank, size) for rank in range(size)]
    assert [v.settle(communicator) for communicator in made] == [0] * size
    return made


def on_all(ranks, inputs, count, issue, code="i"):
    """Calls `issue(rank, send, receive)` on each rank, and returns `count` received values for each."""
    buffers = []
    for rank, values in enumerate(inputs):
        call("cudaSetDevice", rank)
        buffers.append((upload(array(code, values)), upload(bytes(4 * count))))
    for rank in range(len(ranks)):
        call("cudaSetDevice", rank)
        assert issue(rank, *buffers[rank]) in (0, v.NCCL_IN_PROGRESS)
    assert all(v.settle(communicator) == 0 for communicator in ranks)
    results = []
    for rank, (_, receive) in enumerate(buffers):
        call("cudaSetDevice", rank)
        results.append(list(array(code, download(receive, 4 * count))))
    return results


def all_reduce(ranks, inputs, kind=INT32, reduction=SUM, code="i"):
    def issue(rank, send, receive):
        return status("ncclAllReduce", send, receive, len(inputs[0]), kind, reduction, ranks[rank], 0)

    return on_all(ranks, inputs, len(inputs[0]), issue, code)


def scenario_every_collective_moves_the_right_values():
    ranks = communicators(3)
    inputs = [[1, 2, 3], [10, 20, 30], [100, 200, 300]]
    nothing = [0, 0, 0]
    for name, arguments, expected in [
        ("ncclAllReduce", (3, INT32, SUM), [[111, 222, 333]] * 3),
        ("ncclAllReduce", (3, INT32, PRODUCT), [[1000, 8000, 27000]] * 3),
        ("ncclAllReduce", (3, INT32, AVERAGE), [[37, 74, 111]] * 3),
        ("ncclReduce", (3, INT32, MIN, 1), [nothing, [1, 2, 3], nothing]),
        ("ncclBroadcast", (3, INT32, 2), [[100, 200, 300]] * 3),
        ("ncclAllGather", (1, INT32), [[1, 10, 100]] * 3),
        ("ncclReduceScatter", (1, INT32, SUM), [[111, 0, 0], [222, 0, 0], [333, 0, 0]]),
        ("ncclAlltoAll", (1, INT32), [[1, 10, 100], [2, 20, 200], [3, 30, 300]]),
        ("ncclGather", (1, INT32, 0), [[1, 10, 100], nothing, nothing]),
        ("ncclScatter", (1, INT32, 1), [[10, 0, 0], [20, 0, 0], [30, 0, 0]]),
    ]:

        def issue(rank, send, receive, name=name, arguments=arguments):
            return status(name, send, receive, *arguments, ranks[rank], 0)

        assert on_all(ranks, inputs, 3, issue) == expected, name
    assert all_reduce(ranks, [[1], [2**31], [5]], UINT32, MAX, "I") == [[2**31]] * 3


def scenario_a_group_sends_and_receives_at_once():
    ranks = communicators(3)

    def issue(rank, send, receive):
        call("ncclGroupStart")
        call("ncclSend", send, 1, INT32, (rank + 1) % 3, ranks[rank], 0)
        call("ncclRecv", receive, 1, INT32, (rank - 1) % 3, ranks[rank], 0)
        return status("ncclGroupEnd")

    assert on_all(ranks, [[7], [8], [9]], 1, issue) == [[9], [7], [8]]


def scenario_each_rank_premultiplies_by_its_own_scalar():
    ranks = communicators(2)

    def issue(rank, send, receive):
        reduction = c_int()
        call("ncclRedOpCreatePreMulSum", byref(reduction), byref(c_float(rank + 2)), FLOAT32, 1, ranks[rank])
        result = status("ncclAllReduce", send, receive, 1, FLOAT32, reduction, ranks[rank], 0)
        call("ncclRedOpDestroy", reduction, ranks[rank])
        return result

    assert on_all(ranks, [[1], [10]], 1, issue, "f") == [[32], [32]]


def scenario_a_split_orders_ranks_by_key():
    parents, children = communicators(3), [c_void_p() for _ in range(3)]
    for rank, color in enumerate((4, 4, -1)):
        status("ncclCommSplit", parents[rank], color, -rank, byref(children[rank]), 0)
    assert all(v.settle(parent) == 0 for parent in parents)
    assert children[2].value is None
    rank = c_int()
    call("ncclCommUserRank", children[0], byref(rank))
    assert rank.value == 1
    call("ncclCommDestroy", parents[0])
    assert all_reduce(children[:2], [[1], [2]]) == [[3], [3]]


def scenario_the_first_collective_waits_for_its_peers():
    ranks = communicators(2)
    call("cudaSetDevice", 0)
    address = upload(bytes(4))
    assert status("ncclAllReduce", address, address, 1, INT32, SUM, ranks[0], 0) == v.NCCL_IN_PROGRESS
    assert status("ncclAllReduce", address, address, 1, INT32, SUM, ranks[0], 0) == v.NCCL_INVALID_ARGUMENT
    call("cudaStreamQuery", 0)


def start_all_reduce(communicator, device, count=1):
    call("cudaSetDevice", device)
    address, stream = upload(bytes(8)), v.new_stream()
    status("ncclAllReduce", address, address, count, INT32, SUM, communicator, stream)
    assert v.settle(communicator) == 0
    return address, stream


def scenario_a_mismatch_hangs_until_an_abort_leaves_garbage():
    ranks, others = communicators(2), communicators(2)
    all_reduce(ranks, [[1], [2]])
    start_all_reduce(ranks[1], 1, count=2)
    address, stream = start_all_reduce(ranks[0], 0)
    assert all_reduce(others, [[1], [2]]) == [[3], [3]]
    call("cudaSetDevice", 0)
    assert status("cudaStreamQuery", stream) == v.NOT_READY
    call("ncclCommAbort", ranks[0])
    assert download(address, 4, stream) == b"\xff" * 4


def scenario_the_peer_of_an_aborting_rank_may_succeed_with_garbage():
    fates = set()
    for _ in range(40):
        ranks, others = communicators(2), communicators(2)
        all_reduce(ranks, [[1], [2]])
        address, stream = start_all_reduce(ranks[0], 0)
        call("ncclCommAbort", ranks[1])
        all_reduce(others, [[1], [2]])  # time for the news to arrive
        call("cudaSetDevice", 0)
        finished = status("cudaStreamQuery", stream) == 0
        fates.add((v.settle(ranks[0]), download(address, 4, stream) if finished else None))
        for communicator in (ranks[0], *others):
            call("ncclCommAbort", communicator)
    assert fates == {(0, None), (0, b"\xff" * 4), (v.NCCL_REMOTE, None)}


def join_and_wait_to_be_killed(identity):
    assert v.settle(v.join(v.UniqueId.from_buffer_copy(bytes.fromhex(identity)), 1, 2)) == 0
    sys.stdin.read()


def scenario_a_dead_peer_may_be_reported_once_it_is_needed():
    def reported():
        identity = v.unique_id()
        with v.in_another_process(
            "join_and_wait_to_be_killed", bytes(identity).hex(), stdin=subprocess.PIPE
        ) as peer:
            communicator = v.join(identity, 0, 2)
            assert v.settle(communicator) == 0
            peer.kill()
        communicators(1)  # time for the news to arrive
        assert v.settle(communicator) == 0  # a rank that has finished with its peer does not miss it
        address, state = upload(bytes(4)), c_int()
        status("ncclAllReduce", address, address, 1, INT32, SUM, communicator, 0)
        communicators(1)
        call("ncclCommGetAsyncError", communicator, byref(state))
        call("ncclCommAbort", communicator)
        return state.value == v.NCCL_REMOTE

    v.until(reported)


def use_the_executor_and_the_fabric():
    communicators(1)
    address = upload(bytes(4))
    call("cublasSdot_v2", v.make("cublasCreate_v2"), 1, address, 1, address, 1, byref(c_float()))
    signal.pause()


def print_a_unique_id():
    print(bytes(v.unique_id()).hex())


def scenario_a_unique_id_works_once_and_dies_with_its_maker():
    identity = v.unique_id()
    assert v.settle(v.join(identity, 0, 1)) == 0
    assert v.settle(v.join(identity, 0, 1)) == v.NCCL_SYSTEM
    text, _ = v.in_another_process("print_a_unique_id", stdout=subprocess.PIPE).communicate()
    assert v.settle(v.join(v.UniqueId.from_buffer_copy(bytes.fromhex(text)), 0, 1)) == v.NCCL_SYSTEM


def scenario_two_ranks_cannot_share_a_gpu():
    identity = v.unique_id()
    ranks = [v.join(identity, rank, 2, device=0) for rank in range(2)]
    assert [v.settle(communicator) for communicator in ranks] == [v.NCCL_INVALID_USAGE] * 2


def scenario_aborting_during_creation_leaves_nothing_open():
    call("ncclCommAbort", v.join(v.unique_id(), 0, 2))
    before = os.listdir("/proc/self/fd")
    call("ncclCommAbort", v.join(v.unique_id(), 0, 2))
    assert os.listdir("/proc/self/fd") == before


def scenario_a_network_error_spares_later_communicators():
    ranks = communicators(2)
    v.sabotage("network", 1)
    assert [v.settle(communicator) for communicator in ranks] == [0, v.NCCL_REMOTE]
    assert all_reduce(communicators(2), [[1], [2]]) == [[3], [3]]


v.run_scenario(globals())
