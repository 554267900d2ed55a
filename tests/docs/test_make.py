"""The docs' commands for the checkout, in a copy of it. Nothing is downloaded or installed into `.venv`."""

import json
import re
import shutil
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.harness.cluster import ROOT
from tests.harness.tiers import variation

pytestmark = variation
BUILD_SECONDS = 1200


@pytest.fixture
def reader(new_reader):
    folder = new_reader.folder
    left_out = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "build", "bundle", "dist")
    shutil.copytree(ROOT, folder, ignore=left_out, dirs_exist_ok=True, symlinks=True)
    stamps = folder / ".venv/stamps"
    stamps.mkdir(parents=True)
    for name in ("bin", "lib", "pyvenv.cfg"):
        (folder / ".venv" / name).symlink_to(Path(sys.prefix, name))
    # Newer than every source, so that make takes the shared environment as it is.
    for name in ("installed", "compat", "peers", "protos", "native", "simulator", "criu"):
        (stamps / name).touch()
    for name in ("MAKEFLAGS", "FLAGS", "SEED"):
        new_reader.environment.pop(name, None)
    new_reader.environment |= {"PIP_NO_INDEX": "1", "PIP_TARGET": "installed"}
    return new_reader


def test_the_demo(reader):
    output = reader.types("make demo")
    assert "equal the fault-free run's" in output
    assert re.search(r"^step 7 rank 1 loss +(\S+) +\1 +equal, killed *$", output, re.MULTILINE), output


def test_the_hardware_check(reader):
    assert "on the simulator" in reader.types(
        'make gpu-check FLAGS="--sim-gpus 1 --slowness 4"', timeout=1800
    )


def test_a_benchmark(reader):
    reader.types('make bench FLAGS="round_trips --simulated --quick --json all.json"')
    assert json.loads((reader.folder / "all.json").read_text())["figures"]


def test_the_commands_that_run_tests_find_them(reader):
    """They only collect, because this test is among those that they would run."""
    reader.environment["PYTEST_ADDOPTS"] = "--collect-only -q"
    soak = reader.types("make soak")
    assert "tests/soak/test_campaigns.py::" in soak and "tests/docs/test_make.py::" in soak
    assert "tests/compat/test_workloads.py::" in reader.types("make compat")
    assert "test_kills.py::" in reader.types("pytest tests/user/test_kills.py -k seeded")


def test_setting_up_formatting_and_cleaning(reader):
    stamp = reader.folder / ".venv/stamps/criu"
    stamp.unlink()
    # It is the one step that leaves the shared environment alone, once CRIU is there.
    if Path(sys.prefix, "lib/mulligan-criu").exists():
        reader.types("make setup")
        assert stamp.exists()
    (reader.folder / "scripts/untidy.py").write_text("x=1\n")
    reader.types("make format")
    assert (reader.folder / "scripts/untidy.py").read_text() == "x = 1\n"
    assert any(reader.folder.glob("python/**/*.so"))
    reader.types("make clean")
    assert not any(reader.folder.glob("python/**/*.so")) and (reader.folder / ".venv/bin/python").exists()


def test_installing(reader):
    # pip reads the variable of a `--no-` flag backwards.
    reader.environment |= {"PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    reader.types("pip install .", timeout=BUILD_SECONDS)
    installed = {path.name for path in (reader.folder / "installed/mulligan/lib").iterdir()}
    assert installed >= {"libmulligan_shim.so", "libmulligan_files.so", "libmulligan_nvml.so"}


def test_a_wheel_and_a_bundle(reader):
    """Empty wheels stand in for the index."""
    index = reader.folder / "index"
    index.mkdir()
    for package in metadata.distributions():
        name = f"{re.sub(r'[-.]', '_', package.name)}-{package.version}"
        with zipfile.ZipFile(index / f"{name}-py3-none-any.whl", "w") as wheel:
            about = f"Metadata-Version: 2.1\nName: {package.name}\nVersion: {package.version}\n"
            wheel.writestr(f"{name}.dist-info/METADATA", about)
            wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            wheel.writestr(f"{name}.dist-info/RECORD", "")
    reader.environment["PIP_FIND_LINKS"] = str(index)
    reader.types("make wheel", timeout=BUILD_SECONDS)
    assert {path.suffix for path in reader.folder.glob("dist/*")} == {".gz", ".whl"}
    reader.types("pip install dist/*.whl")
    assert (reader.folder / "installed/bin/mulligan").exists()
    reader.types("make bundle", timeout=BUILD_SECONDS)
    packed = {path.name.partition("-")[0] for path in reader.folder.glob("bundle/*.whl")}
    assert "grpcio" in packed and "torch" not in packed

    # On the other machine, edits of Python and of C take effect. The empty wheels hide nothing there.
    reader.types(f"make bundle BUNDLE_PYTHON={sys.version_info[0]}.{sys.version_info[1]}")
    shutil.rmtree(reader.folder / ".venv")
    for built in reader.folder.glob("python/**/*.so"):
        built.unlink()
    reader.environment |= {"PYTHON": sys.executable, "PIP_FIND_LINKS": ""}
    probes, driver = reader.folder / "python/mulligan/gpu_check/probes.py", reader.folder / "simulator/nvml.c"
    probes.write_text(probes.read_text().replace("Xid events", "edited events"))
    check = 'make gpu-check FLAGS="--sim-gpus 1 --slowness 4 --only machine"'
    assert "edited events" in reader.types(check)
    assert (reader.folder / "python/mulligan/lib/libmulligan_files.so").exists()
    driver.write_text(driver.read_text() + 'const char edited[] = "an edit of C";\n')
    assert "1 passed" in reader.types(check, timeout=BUILD_SECONDS)
    assert b"an edit of C" in (reader.folder / "python/mulligan_sim/libmulligan_sim.so").read_bytes()
