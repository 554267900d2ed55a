"""The call table against the vendor's headers and against what PyTorch really imports."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import mulligan
from mulligan.calls.generate import Generator
from mulligan.calls.kinds import Queued
from mulligan.calls.table import TABLE
from tests.harness.cluster import ROOT

SHIM = Path(mulligan.__file__).parent / "lib/libmulligan_shim.so"


def package(name):
    return Path(importlib.util.find_spec(name).origin).parent


def symbols(library, which):
    listing = subprocess.run(["nm", "-D", which, library], capture_output=True, text=True, check=True).stdout
    return [line.split()[-1] for line in listing.splitlines()]


@pytest.fixture(scope="module")
def declared():
    sys.path.insert(0, str(ROOT / "scripts"))
    try:
        return importlib.import_module("build_native").vendor_declarations()
    finally:
        sys.path.pop(0)


def test_every_declared_call_is_in_the_shim_unless_it_needs_no_device(declared):
    assert len(declared) > 1300
    assert declared.keys() - set(symbols(SHIM, "--defined-only")) == set(TABLE.host_only)


def test_every_local_call_is_declared_by_the_vendor(declared):
    assert set(TABLE.local) - declared.keys() == {
        "cudaProfilerStart",
        "cudaProfilerStop",
    }  # not in the wheels


def test_a_misspelt_call_fails_the_build(declared):
    table = type(TABLE)(**{**vars(TABLE), "queued": [Queued("cudaMemsetAsynk")]})
    with pytest.raises(ValueError, match="cudaMemsetAsynk"):
        Generator(table, declared)


def test_nothing_that_pytorch_imports_reaches_the_runtime_cublas_or_the_driver():
    exported = {*symbols(SHIM, "--defined-only"), *TABLE.host_only}
    imported = {
        name
        for library in (package("torch") / "lib").glob("*.so")
        for name in symbols(library, "--undefined-only")
    }
    ours = {name.split("@")[0] for name in imported if "@libcudart" in name or "@libcublas" in name}
    ours |= set(symbols(package("torch") / "lib/libcaffe2_nvrtc.so", "--undefined-only")) & {
        n for n in imported if n.startswith("cu")
    }
    assert len(ours) > 250 and not ours - exported


def test_the_shim_needs_no_python_and_no_vendor_library():
    dynamic = subprocess.run(["readelf", "-d", SHIM], capture_output=True, text=True, check=True).stdout
    needed = {line.split("[")[1].split(".so")[0] for line in dynamic.splitlines() if "(NEEDED)" in line}
    assert "libc" in needed and needed <= {"libc", "libdl", "libpthread"}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_proxys_own_kernels_assemble(tmp_path, architecture):
    ptxas, source = package("triton") / "backends/nvidia/bin/ptxas", SHIM.parents[1] / "proxy/instruments.ptx"
    subprocess.run(
        [ptxas, "--warning-as-error", "-arch", architecture, source, "-o", tmp_path / "out.cubin"], check=True
    )
    assert b"mulligan_checksum" in (tmp_path / "out.cubin").read_bytes()
