"""Calls that need no GPU, which the vendor's own libraries can answer too: `descriptors.py [LIBRARY...]`."""

import ctypes
import sys
from ctypes import byref, c_bool, c_int, c_int64, c_size_t, c_uint64, c_void_p

for path in sys.argv[1:]:
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
api = ctypes.CDLL(None)
TENSOR, CONVOLUTION = 17, 1
UNREADABLE = {101, 900}  # the vendor does not give these back
DATA_TYPE, BOOLEAN, INT64, CONVOLUTION_MODE = 1, 2, 3, 7


def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\n")


def create(function, *before, after=()):
    handle = c_void_p()
    assert getattr(api, function)(*before, byref(handle), *after) == 0
    return handle


def array(kind, *values):
    return (kind * len(values))(*values)


def set_and_read(kind, attributes):
    """A status's thousands say what kind of error it is."""
    descriptor = create("cudnnBackendCreateDescriptor", kind)
    for name, (element, values) in attributes.items():
        assert api.cudnnBackendSetAttribute(descriptor, name, element, c_int64(len(values)), values) == 0
    status = api.cudnnBackendFinalize(descriptor)
    say("finalize", status // 1000)
    for name, (element, values) in attributes.items() if status == 0 else ():
        if name in UNREADABLE:
            continue
        # One more element than is asked for, which must stay as it is.
        count, read = c_int64(), array(values._type_, *[7] * (len(values) + 1))
        status = api.cudnnBackendGetAttribute(
            descriptor, name, element, c_int64(len(values)), byref(count), read
        )
        say(name, status, count.value, list(read))
    say("destroy", api.cudnnBackendDestroyDescriptor(descriptor))


tensor = {
    900: (INT64, array(c_int64, 16)),
    901: (DATA_TYPE, array(c_int, 2)),
    902: (INT64, array(c_int64, 2, 3, 5, 7)),
    903: (INT64, array(c_int64, 105, 35, 7, 1)),
    906: (INT64, array(c_int64, 1 << 40)),
    907: (BOOLEAN, array(c_bool, False)),
}
set_and_read(TENSOR, tensor)
set_and_read(TENSOR, {name: value for name, value in tensor.items() if name != 902})
geometry = {name: (INT64, array(c_int64, 1, 2)) for name in (102, 103, 104, 105)}
modes = {
    100: (DATA_TYPE, array(c_int, 0)),
    101: (CONVOLUTION_MODE, array(c_int, 1)),
    106: (INT64, array(c_int64, 2)),
}
set_and_read(CONVOLUTION, modes | geometry)

older = create("cudnnCreateTensorDescriptor")
for sizes in ((2, 3, 4, 5), (6, 7, 8, 9)):
    say("set", api.cudnnSetTensorNdDescriptor(older, 1, 4, array(c_int, *sizes), array(c_int, 504, 72, 9, 1)))
    results = [array(c_int, 0), array(c_int, 0), array(c_int, 0, 0, 0, -1), array(c_int, 0, 0, 0, -1)]
    say("get", api.cudnnGetTensorNdDescriptor(older, 3, *results), *map(list, results))

operation = create("cublasLtMatmulDescCreate", after=(68, 0))
layout = create("cublasLtMatrixLayoutCreate", after=(0, c_uint64(4), c_uint64(4), c_int64(4)))
say("transpose", api.cublasLtMatmulDescSetAttribute(operation, 3, array(c_int, 1), c_size_t(4)))
say("nothing", api.cublasLtMatmulDescSetAttribute(operation, 3, None, c_size_t(4)))
say("batch", api.cublasLtMatrixLayoutSetAttribute(layout, 5, array(c_int, 2), c_size_t(4)))
say("destroy", api.cublasLtMatmulDescDestroy(operation), api.cublasLtMatrixLayoutDestroy(layout))
