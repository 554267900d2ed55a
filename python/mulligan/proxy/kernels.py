"""Loads the script's kernels and device variables from the catalog, each when it is first needed."""

from typing import Any

from mulligan._native import ffi, lib
from mulligan.protocol.channel import Channel, address_of, pointer
from mulligan.proxy import vendor
from mulligan.proxy.vendor import Fatal, VendorError, call, result, state

_ATTRIBUTES = 16


class ScriptKernels:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        # By device and place in the catalog. The image is kept: the driver may read it lazily.
        self._modules: dict[tuple[int, int], tuple[Any, bytes]] = {}
        self._layouts: dict[tuple[int, int], Any] = {}

    def load(self, kernel: int, device: int) -> Any:
        """Hands the kernel to the dispatch loop, and returns its layout."""
        if (kernel, device) in self._layouts:
            return self._layouts[kernel, device]
        self._layouts[kernel, device] = layout = self._load(kernel, device)
        return layout

    def _load(self, kernel: int, device: int) -> Any:
        vendor.use_device(device)
        key = device, self._channel.fields.kernels[kernel].image
        if key not in self._modules:
            image = self._channel.module_image(kernel, state.cursor)
            self._modules[key] = result("void *", "cuModuleLoadData", ffi.from_buffer(image)), image
        name = ffi.new("char[]", self._channel.kernel_name(kernel, state.cursor))
        if self._channel.fields.kernels[kernel].is_variable:
            return _load_variable(kernel, device, self._modules[key][0], name)
        function = result("void *", "cuModuleGetFunction", self._modules[key][0], name)
        layout = _layout(function)
        lib.mg_set_function(kernel, device, function, layout)
        return layout


def _check_unmoved(variable: int, device: int, name: Any, content: Any) -> None:
    """A variable can start with another value in a new proxy only if that value holds an address."""
    first = state.channel.initial_sums[variable]
    ours = (lib.mg_checksum(content, len(content)) & ~0xFF) + 1 + device
    if first != ours and first & 0xFF == 1 + device:
        raise Fatal(
            f"the device variable {ffi.string(name).decode()} is initialized with an address, which has"
            " moved; such a variable cannot be recovered, so pass the address as an argument"
        )
    state.channel.initial_sums[variable] = first or ours


def _load_variable(variable: int, device: int, module: Any, name: Any) -> Any:
    address, size = ffi.new("uint64_t *"), ffi.new("size_t *")
    call("cuModuleGetGlobal_v2", address, size, module, name)
    # A replay may go back to before its first use, and by then kernels have written it.
    initial = result("void *", "cudaMalloc", size[0])
    stream = vendor.borrow_stream(device)
    call("cudaMemcpyAsync", initial, pointer(address[0]), size[0], lib.cudaMemcpyDefault, stream)
    content = ffi.new("char[]", size[0] + -size[0] % 8)
    call("cudaMemcpyAsync", content, initial, size[0], lib.cudaMemcpyDeviceToHost, stream)
    call("cudaStreamSynchronize", stream)
    _check_unmoved(variable, device, name, content)
    lib.mg_set_variable(variable, device, address[0], address_of(initial))
    return ffi.new("mg_kernel_layout *", {"bytes": size[0]})


def _layout(function: Any) -> Any:
    layout = ffi.new("mg_kernel_layout *")
    for attribute in range(_ATTRIBUTES):
        layout.attributes[attribute] = result("int", "cuFuncGetAttribute", attribute, function)
    offset, size = ffi.new("size_t *"), ffi.new("size_t *")
    while True:
        try:
            call("cuFuncGetParamInfo", function, layout.count, offset, size)
        except VendorError as error:
            if error.code == lib.cudaErrorInvalidValue:  # the only way to learn how many there are
                return layout
            raise
        if layout.count == lib.MG_MAX_PARAMETERS:
            raise Fatal(f"a kernel has more than {lib.MG_MAX_PARAMETERS} parameters")
        layout.offsets[layout.count], layout.sizes[layout.count] = offset[0], size[0]
        layout.bytes = max(layout.bytes, offset[0] + size[0])
        layout.count += 1
