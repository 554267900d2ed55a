"""Scenarios for the vendor's waits, costs and lasting faults. Times are checked only from below."""

import ctypes
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p

import vendor as v
from vendor import call, status, upload

from mulligan_sim import machine

INT32, SUM = 2, 0
UNAVAILABLE, SYSTEM_NOT_READY = 46, 802
NVML_NO_PERMISSION, NVML_TIMEOUT, NVML_LOST, NVML_UNKNOWN = 4, 10, 15, 999
UNDEFINED = -(2**31)
SECONDS = 0.2  # what each cost is set to


@contextmanager
def taking(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start >= seconds


def sabotage(how, gpu, *flags):
    subprocess.run(
        [sys.executable, "-m", "mulligan_sim.sabotage", v.FOLDER, how, str(gpu), *flags], check=True
    )


@contextmanager
def broken(how, gpu):
    sabotage(how, gpu)
    try:
        yield
    finally:
        sabotage("repair", gpu)


def elsewhere(name, *arguments):
    """What a function of this file prints in a new process."""
    return v.in_another_process(name, *arguments, stdout=subprocess.PIPE).communicate()[0].strip()


def communicators(size):
    identity = v.unique_id()
    made = [v.join(identity, rank, size) for rank in range(size)]
    assert [v.settle(each) for each in made] == [0] * size
    return made


def state(communicator):
    found = c_int()
    call("ncclCommGetAsyncError", communicator, byref(found))
    return found.value


def issue(name, ranks, rank, argument):
    call("cudaSetDevice", rank)
    buffer = v.make("cudaMalloc", 64)
    buffers = (buffer,) if name in ("ncclSend", "ncclRecv") else (buffer, buffer)
    return status(name, *buffers, 1, INT32, *argument, ranks[rank], v.new_stream())


def on_all(name, ranks, *argument):
    for rank in range(len(ranks)):
        issue(name, ranks, rank, argument)
    return [v.settle(each) for each in ranks]


def is_held(communicator):
    """After the fabric has had time to answer, and more polls than a hostile group takes."""
    communicators(1)
    return {state(communicator) for _ in range(10)} == {v.NCCL_IN_PROGRESS}


def scenario_a_first_message_waits_for_its_peer_in_each_direction():
    ranks = communicators(3)
    assert on_all("ncclAllReduce", ranks, SUM) == [0] * 3
    for sender, receiver in ((0, 1), (1, 0), (0, 2)):
        issue("ncclRecv", ranks, receiver, [sender])
        assert is_held(ranks[receiver])
        issue("ncclSend", ranks, sender, [receiver])
        assert [v.settle(each) for each in ranks] == [0] * 3
    issue("ncclRecv", ranks, 1, [0])
    assert v.settle(ranks[1]) == 0


def scenario_a_gather_connects_only_towards_its_root():
    ranks = communicators(2)
    assert on_all("ncclGather", ranks, 0) == [0, 0]
    issue("ncclSend", ranks, 1, [0])
    assert v.settle(ranks[1]) == 0
    issue("ncclSend", ranks, 0, [1])
    assert is_held(ranks[0])


def scenario_a_first_message_may_learn_that_its_peer_is_gone():
    def is_told():
        ranks = communicators(2)
        issue("ncclSend", ranks, 0, [1])
        call("ncclCommAbort", ranks[1])
        return not is_held(ranks[0]) and state(ranks[0]) == v.NCCL_REMOTE

    v.until(is_told)


def join_and_wait(identity):
    assert v.settle(v.join(v.UniqueId.from_buffer_copy(bytes.fromhex(identity)), 1, 2)) == 0
    print(flush=True)
    sys.stdin.read()


def scenario_an_abort_waits_for_local_peers_only_without_cumem_host_memory():
    for enabled in "10":
        os.environ["NCCL_CUMEM_HOST_ENABLE"] = enabled
        identity = v.unique_id()
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with v.in_another_process("join_and_wait", bytes(identity).hex(), **pipes) as peer:
            communicator = v.join(identity, 0, 2)
            assert v.settle(communicator) == 0
            peer.stdout.readline()
            abort = threading.Thread(target=call, args=("ncclCommAbort", communicator))
            abort.start()
            abort.join(0.5 if enabled == "0" else 60)
            assert abort.is_alive() == (enabled == "0")
            peer.kill()
        abort.join()


def fail_and_print_the_last_error():
    (communicator,) = communicators(1)
    sabotage("network", 0)
    assert state(communicator) == v.NCCL_REMOTE
    last_error = ctypes.CDLL(str(machine.LIBRARY)).ncclGetLastError
    last_error.restype = c_char_p
    print(last_error(None).decode())


def scenario_a_warning_is_printed_on_request():
    os.environ.pop("NCCL_DEBUG", None)
    assert elsewhere("fail_and_print_the_last_error") == "the network failed"
    os.environ["NCCL_DEBUG"] = "WARN"
    assert elsewhere("fail_and_print_the_last_error").endswith(
        "NCCL WARN the network failed\nthe network failed"
    )
    os.environ["NCCL_DEBUG_FILE"] = f"{v.FOLDER}/warnings.%p"
    assert elsewhere("fail_and_print_the_last_error") == "the network failed"
    (file,) = v.FOLDER.glob("warnings.[0-9]*")
    assert "NCCL WARN the network failed" in file.read_text()


def scenario_a_split_inherits_the_recorded_configuration():
    def config(max_ctas):
        return (c_int * 9)(32, 0, 0xCAFEBEEF, 23007, 0, UNDEFINED, UNDEFINED, max_ctas, 7)

    ids, parents = (v.UniqueId * 2)(v.unique_id(), v.unique_id()), [c_void_p(), c_void_p()]
    assert status("ncclCommInitRankScalable", byref(parents[0]), 1, 0, 2, ids, 0) == v.NCCL_INVALID_ARGUMENT
    for rank, parent in enumerate(parents):
        call("cudaSetDevice", rank)
        status("ncclCommInitRankScalable", byref(parent), 2, rank, 2, ids, config(8))
    children = [c_void_p(), c_void_p()]
    for given in (0, config(4)):
        assert [v.settle(parent) for parent in parents] == [0, 0]
        for parent, child in zip(parents, children, strict=True):
            status("ncclCommSplit", parent, 0, 0, byref(child), given)
    assert [v.settle(parent) for parent in parents] == [0, 0]
    own = [r for r in machine.recorded_communicators(v.FOLDER) if (r.pid, r.rank) == (os.getpid(), 1)]
    common = {"blocking": "0", "size": "32", "version": "23007"}
    expected = [(ids, common | {"maxCTAs": most}) for ids, most in ((2, "8"), (0, "8"), (0, "4"))]
    assert [(each.ids, each.config) for each in own] == expected


def reduce_once():
    print(on_all("ncclAllReduce", communicators(2), SUM))


def scenario_a_failed_card_sticks_to_the_process():
    ranks = communicators(2)
    with broken("nic", 1):
        assert [state(each) for each in ranks] == [0, v.NCCL_SYSTEM]
    ranks = communicators(2)
    assert issue("ncclAllReduce", ranks, 1, [SUM]) == v.NCCL_SYSTEM
    assert elsewhere("reduce_once") == "[0, 0]"


def scenario_a_cable_fails_every_process_until_the_repair():
    ranks = communicators(2)
    with broken("cable", 2):
        assert [state(each) for each in ranks] == [v.NCCL_REMOTE] * 2
        assert elsewhere("reduce_once") == str([v.NCCL_REMOTE] * 2)
    assert on_all("ncclAllReduce", communicators(2), SUM) == [0, 0]


def scenario_a_process_that_found_no_driver_never_gets_one():
    with broken("no-driver", 1):
        assert status("cuInit", 0) == SYSTEM_NOT_READY
    assert status("cudaSetDevice", 0) == SYSTEM_NOT_READY
    assert elsewhere("open_a_context", 0) == "0"


def open_a_context(device):
    print(status("cudaSetDevice", int(device)))


def scenario_a_lasting_fault_can_end_by_itself():
    sabotage("no-context", 0, "--seconds", "600")
    assert status("cudaSetDevice", 0) == UNAVAILABLE
    with taking(0.3):
        sabotage("no-context", 0, "--seconds", "0.3")
        v.until(lambda: status("cudaSetDevice", 0) == 0)


def nvml_handle(gpu):
    call("nvmlInit_v2")
    handle = c_void_p()
    call("nvmlDeviceGetHandleByIndex_v2", gpu, byref(handle))
    return handle


def recovery_action(handle):
    """Or NVML's error, negated."""
    field = (c_uint * 10)(230)
    return -status("nvmlDeviceGetFieldValues", handle, 1, field) or field[8]


def meet_an_xid(how, count):
    handle, events = nvml_handle(2), v.make("nvmlEventSetCreate")
    call("nvmlDeviceRegisterEvents", handle, 8, events)
    call("cudaSetDevice", 2)
    sabotage(how, 2, "--count", count)
    event, xids = (ctypes.c_uint64 * 4)(), []
    while status("nvmlEventSetWait_v2", events, event, 0) != NVML_TIMEOUT:
        xids.append(event[2])
    assert xids == [int(how.rpartition("-")[2])] * int(count)
    print(status("cudaDeviceSynchronize"), elsewhere("open_a_context", 2), recovery_action(handle))
    sabotage("repair", 2)


def scenario_an_xid_has_the_catalogs_effect():
    assert elsewhere("meet_an_xid", "xid-121", 200) == "0 0 0"
    assert elsewhere("meet_an_xid", "other-xid-119", 1) == "0 0 0"
    assert elsewhere("meet_an_xid", "xid-94", 1) == f"{v.LAUNCH_FAILURE} 0 0"
    assert elsewhere("meet_an_xid", "xid-119", 1) == f"{v.LAUNCH_FAILURE} {UNAVAILABLE} 1"
    assert elsewhere("meet_an_xid", "xid-79", 1) == f"{v.LAUNCH_FAILURE} {UNAVAILABLE} {-NVML_LOST}"


def scenario_nvml_may_refuse_or_hang():
    handle, other = nvml_handle(1), nvml_handle(0)
    for how, error in (("unknown", NVML_UNKNOWN), ("no-permission", NVML_NO_PERMISSION)):
        with broken(how, 1):
            assert (recovery_action(handle), recovery_action(other)) == (-error, 0)
    with broken("nvml-stuck", 1):
        asking = threading.Thread(target=recovery_action, args=[handle])
        asking.start()
        asking.join(0.2)
        assert asking.is_alive()
    asking.join()


def print_the_drivers_version():
    version = c_int()
    call("nvmlSystemGetCudaDriverVersion", byref(version))
    print(version.value)


def scenario_the_drivers_version_can_be_set():
    os.environ["MULLIGAN_SIM_DRIVER"] = "12080"
    assert elsewhere("print_the_drivers_version") == "12080"


def scenario_pinning_is_recorded_and_can_be_refused():
    with broken("no-pinning", 0):
        assert status("cudaHostAlloc", byref(c_void_p()), 4096, 0) == v.OUT_OF_MEMORY
    v.make("cudaHostAlloc", 8192, 0)
    assert [pin.size for pin in machine.recorded_pins(v.FOLDER) if pin.pid == os.getpid()] == [8192]


def scenario_a_full_queue_blocks_only_its_own_streams_launches():
    def launch_many():
        for _ in range(1100):
            done.append(v.launch(checksum, buffer, buffer, stream=stream))

    checksum, buffer = v.kernel("mulligan_checksum"), upload(bytes(32))
    assert v.launch(checksum, buffer, buffer) == 0  # a first launch would wait for the device
    ranks, done = communicators(2), []
    assert on_all("ncclAllReduce", ranks, SUM) == [0, 0]
    call("cudaSetDevice", 0)
    stream, summed = v.new_stream(), upload(bytes(4))
    status("ncclAllReduce", summed, summed, 1, INT32, SUM, ranks[0], stream)
    assert v.settle(ranks[0]) == 0
    launcher = threading.Thread(target=launch_many)
    launcher.start()
    v.until(lambda: len(done) >= 1023)
    launcher.join(0.2)
    assert len(done) == 1023
    assert status("cudaStreamQuery", stream) == v.NOT_READY
    assert v.launch(checksum, buffer, buffer, stream=v.new_stream()) == 0
    issue("ncclAllReduce", ranks, 1, [SUM])
    assert v.settle(ranks[1]) == 0
    launcher.join()
    assert done == [0] * 1100


def scenario_an_asserts_message_waits_for_a_flush_point():
    import torch

    failing = torch.zeros((), device="cuda")
    errors = os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            torch._assert_async(failing)
            v.until(lambda: status("cudaStreamQuery", 0) not in (0, v.NOT_READY))
            before = os.pread(2, 1000, 0)
            status("cudaDeviceSynchronize")
            after = os.pread(2, 1000, 0)
        finally:
            os.dup2(errors, 2)
    assert b"assert" not in before and b"device-side assert" in after


def costly_the_driver_and_a_context():
    with taking(SECONDS):
        call("cuInit", 0)
    with taking(SECONDS):
        call("cudaSetDevice", 0)


def pin_and_die():
    v.make("cudaHostAlloc", 3 * v.MIB, 0)
    os._exit(0)


def costly_pinning_by_the_byte_even_after_a_death():
    call("cuInit", 0)
    elsewhere("pin_and_die")
    with taking(4 * SECONDS):
        call("cudaSetDevice", 0)
    block = mmap.mmap(-1, 2 * v.MIB)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    with taking(2 * SECONDS):
        call("cudaHostRegister", address, len(block), 0)
    with taking(2 * SECONDS):
        call("cudaHostUnregister", address)


def costly_a_communicators_life():
    for device in range(2):
        call("cudaSetDevice", device)
    v.unique_id()  # waits until the fabric runs
    with taking(SECONDS):
        ranks = communicators(2)
    with taking(SECONDS):
        assert on_all("ncclAllReduce", ranks, SUM) == [0, 0]
    with taking(SECONDS):
        assert on_all("ncclAlltoAll", ranks) == [0, 0]
    with taking(SECONDS):
        call("ncclCommAbort", ranks[0])


def costly_a_group_connects_its_communicators_in_turn():
    both = communicators(2), communicators(2)
    with taking(2 * SECONDS):
        for rank in range(2):
            call("ncclGroupStart")
            for ranks in both:
                issue("ncclAllReduce", ranks, rank, [SUM])
            status("ncclGroupEnd")
        assert [v.settle(each) for ranks in both for each in ranks] == [0] * 4


def endless_set_up_is_in_progress_and_can_be_aborted():
    """With a cost of hours, only calls that do not wait for it can return."""
    made = [v.join(v.unique_id(), 0, 1) for _ in range(3)]
    time.sleep(SECONDS)
    assert [state(each) for each in made] == [v.NCCL_IN_PROGRESS] * 3
    for each in made:
        call("ncclCommAbort", each)


v.run_scenario(globals())
