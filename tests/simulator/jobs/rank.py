"""One rank that a test drives: each line of input is a call, and each line of output its result."""

import hashlib
import json
import os
import random
import select
import sys
from array import array
from ctypes import byref, c_int, c_size_t, c_void_p, create_string_buffer

import vendor as v
from vendor import call, download, status, upload

FLOAT32, SUM = 7, 0


class Rank:
    def make_id(self, interfaces=""):
        os.environ["NCCL_SOCKET_IFNAME"] = interfaces
        made = v.UniqueId()
        return status("ncclGetUniqueId", byref(made)) or bytes(made).hex()

    def join(self, identity, rank, size, device=0):
        self.rank, self.size = rank, size
        self.communicator = v.join(v.UniqueId.from_buffer_copy(bytes.fromhex(identity)), rank, size, device)

    def set_variable(self, name, value):
        os.environ[name] = value

    def allocate(self, mib, device=0):
        call("cudaSetDevice", device)
        self.block = c_void_p()
        return status("cudaMalloc", byref(self.block), mib * v.MIB)

    def free(self):
        call("cudaFree", self.block)

    def fork(self):
        """The child ends with this process's input, and not before."""
        has_started, starts = os.pipe()
        if not os.fork():
            os.write(starts, b".")  # until it runs, it holds its parent's locks
            ending = select.poll()
            ending.register(0, select.POLLHUP)
            ending.poll()
            os._exit(0)
        os.read(has_started, 1)

    def memory(self, device=0):
        """The free and the total MiB, on which CUDA and NVML must agree."""
        call("cudaSetDevice", device)
        free, total, reading = c_size_t(), c_size_t(), (c_size_t * 3)()
        call("cudaMemGetInfo", byref(free), byref(total))
        call("nvmlDeviceGetMemoryInfo", self._nvml(device), reading)
        assert list(reading) == [total.value, free.value, total.value - free.value]
        return free.value / v.MIB, total.value / v.MIB

    def uuid(self, device):
        text = create_string_buffer(96)
        call("nvmlDeviceGetUUID", self._nvml(device), text, 96)
        return text.value.decode()

    @staticmethod
    def _nvml(device):
        call("nvmlInit_v2")
        handle = c_void_p()
        call("nvmlDeviceGetHandleByIndex_v2", device, byref(handle))
        return handle

    def synchronize(self):
        return status("cudaDeviceSynchronize")

    def settle(self):
        return v.settle(self.communicator)

    def abort(self):
        call("ncclCommAbort", self.communicator)

    def destroy(self):
        call("ncclCommDestroy", self.communicator)

    def split(self, color, key):
        child, rank, size = c_void_p(), c_int(), c_int()
        status("ncclCommSplit", self.communicator, color, key, byref(child), 0)
        assert self.settle() == 0
        self.destroy()
        if not child.value:
            return None
        call("ncclCommUserRank", child, byref(rank))
        call("ncclCommCount", child, byref(size))
        self.communicator, self.rank, self.size = child.value, rank.value, size.value
        return self.rank

    def start(self, name="ncclAllReduce", count=64, *rest):
        dice = random.Random(self.rank)
        values = array("f", (dice.gauss(0, 1) for _ in range(999))) * (count * self.size // 999 + 1)
        self.bytes = 4 * count * self.size
        send, self.output = upload(values[: count * self.size]), upload(bytes(self.bytes))
        self.stream = v.new_stream()
        where = self.communicator, self.stream
        if name == "ring":
            call("ncclGroupStart")
            call("ncclSend", send, count, FLOAT32, (self.rank + 1) % self.size, *where)
            call("ncclRecv", self.output, count, FLOAT32, (self.rank - 1) % self.size, *where)
            status("ncclGroupEnd")
        else:
            rest = (SUM,) if name == "ncclAllReduce" else rest
            status(name, send, self.output, count, FLOAT32, *rest, *where)
        return self.settle()

    def outcome(self):
        """An error, or "garbage", or the output's digest; None while it runs."""
        if error := self.settle():
            return error
        if status("cudaStreamQuery", self.stream):
            return None
        output = download(self.output, self.bytes, self.stream)
        return "garbage" if output.startswith(b"\xff" * 4) else hashlib.sha256(output).hexdigest()

    def finish(self):
        return v.until(self.outcome)

    def run(self, *arguments):
        return self.start(*arguments) or self.finish()


if __name__ == "__main__":
    own = Rank()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(own, method)(*arguments)), flush=True)
