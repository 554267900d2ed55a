"""Puts a secret on the GPU, and prints it when its input ends. Without PyTorch it starts at once."""

import ctypes
import os
import sys

cuda, buffer, secret = ctypes.CDLL(None), ctypes.c_void_p(), ctypes.create_string_buffer(b"secret", 8)
size, either_way = ctypes.c_size_t(len(secret)), 4
os.environ["PADDING"] = "x" * int(os.environ.get("PADDING", 0))
assert cuda.cudaMalloc(ctypes.byref(buffer), size) == cuda.cudaMemcpy(buffer, secret, size, either_way) == 0
print("ready", flush=True)
sys.stdin.read()
found = ctypes.create_string_buffer(len(secret))
assert cuda.cudaMemcpy(found, buffer, size, either_way) == 0
print(found.value.decode())
