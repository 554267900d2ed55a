"""Loads the trainer's kernels from the catalog, each when it is first needed."""

from typing import Any

from mulligan._native import ffi, lib
from mulligan.channel import Channel
from mulligan.proxy import vendor
from mulligan.proxy.vendor import Fatal, VendorError, call, result

_ATTRIBUTES = 16


class Kernels:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        # By device and place in the catalog. The image is kept: the driver may read it lazily.
        self._modules: dict[tuple[int, int], tuple[Any, bytes]] = {}

    def load(self, kernel: int, device: int) -> Any:
        """Hands the kernel to the dispatch loop, and returns its layout."""
        vendor.use_device(device)
        key = device, self._channel.fields.kernels[kernel].image
        if key not in self._modules:
            image = self._channel.module_image(kernel)
            self._modules[key] = result("void *", "cuModuleLoadData", ffi.from_buffer(image)), image
        name = ffi.new("char[]", self._channel.kernel_name(kernel))
        function = result("void *", "cuModuleGetFunction", self._modules[key][0], name)
        layout = _layout(function)
        lib.mg_set_function(kernel, device, function, layout)
        return layout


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
