"""`resume` finds the build that a checkpoint's processes hold, or says how to get it back."""

import hashlib
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from mulligan.checkpoints.manifest import FORMAT
from mulligan.checkpoints.store import read_manifest
from mulligan.job.build_store import SHIM
from tests.checkpoints.formats import fixture, reseal
from tests.harness.cluster import ROOT, TIMEOUT
from tests.harness.shell import Shell

ARGUMENTS = ["resume", "--checkpoint-dir", "saved", "--spare-gpus=1"]
OLD_SHIM = b"the old shim"
NOBODY = 65534


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    return shell


def copy_of(number, folder, name="checkpoint-000001"):
    checkpoint = shutil.copytree(fixture(number) / "checkpoint-000001", folder / "saved" / name)
    for path in (checkpoint, *checkpoint.iterdir()):
        path.chmod(0o700)
    return checkpoint


def carrying_a_build(folder, number=FORMAT, name="checkpoint-000001", store="builds"):
    checkpoint = copy_of(number, folder, name)
    build = folder / store / read_manifest(checkpoint).build.folder.name
    reseal(checkpoint, build={"folder": str(build), "dependencies": {}})
    return checkpoint, build


def refusal(shell):
    refused = shell.call(*ARGUMENTS)
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (1, "", 1), refused
    return refused.stderr


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file to another user")
    os.chown(path, NOBODY, NOBODY)


@pytest.mark.parametrize("number", range(2, FORMAT + 1))
def test_the_process_becomes_the_carried_build_even_if_its_copy_was_altered(shell, number):
    _, build = carrying_a_build(shell.folder, number)
    for _ in range(2):
        resumed = shell.start(*ARGUMENTS)
        out, said = resumed.communicate(timeout=TIMEOUT)
        assert json.loads(out) == {"pid": resumed.pid, "build": str(build), "arguments": ARGUMENTS}, said
        (build / "__main__.py").write_text("altered")


def test_a_damaged_build_costs_only_its_own_checkpoint(shell):
    _, build = carrying_a_build(shell.folder)
    newer, other = carrying_a_build(shell.folder, name="checkpoint-000002", store="other")
    os.truncate(newer / "build.zip", 10)
    assert json.loads(shell.call(*ARGUMENTS).stdout)["build"] == str(build) and not other.exists()


@pytest.mark.parametrize("opened", [lambda path: path.chmod(0o770), give_away], ids=["writable", "owned"])
@pytest.mark.parametrize("name", ["saved/checkpoint-000001", "saved/checkpoint-000001/build.zip", "builds"])
def test_no_code_is_run_that_another_user_could_have_written(shell, name, opened):
    _, build = carrying_a_build(shell.folder)
    build.parent.mkdir(mode=0o700)
    opened(shell.folder / name)
    said = refusal(shell)
    assert ("only you can write" if name == "builds" else "another user") in said and not build.exists()


def of_format_1(folder, root):
    checkpoint = copy_of(1, folder)
    (checkpoint / "processes").mkdir()
    (checkpoint / "processes/tree.json").write_text(json.dumps({"read": [[str(root / SHIM), "sample"]]}))
    reseal(checkpoint, builds={"shim": hashlib.sha256(OLD_SHIM).hexdigest()})
    for name, data in {
        SHIM: OLD_SHIM,
        "mulligan/__init__.py": b"",
        "mulligan/checkpoints/manifest.py": b"\nFORMAT = 1\n",
        "mulligan/cli/app.py": b"import sys\ndef main(): print('old', *sys.argv[1:])",
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def test_format_1_goes_to_its_own_checkout_and_else_names_the_commands_that_restore_that(shell):
    checkout = shell.folder / "old"
    of_format_1(shell.folder, checkout / "python")
    assert shell.call(*ARGUMENTS).stdout.split() == ["old", *ARGUMENTS]

    build = f"git -C {checkout} checkout 427ca25 && make -C {checkout} setup`"
    (checkout / ".git").mkdir()
    (checkout / "python/mulligan/checkpoints/manifest.py").write_text("\nFORMAT = 2\n")
    assert f"`{build}" in refusal(shell)
    shutil.rmtree(checkout)
    source = ROOT if (ROOT / ".git").exists() else "REPOSITORY"
    assert f"`git clone {source} {checkout} && {build}" in refusal(shell)


def test_format_1_names_the_wheel_that_has_its_shim(shell):
    site = shell.folder / "venv/lib/python3.11/site-packages"
    of_format_1(shell.folder, site)
    (site / SHIM).write_bytes(b"upgraded")
    assert "WHEEL`, for the wheel that it was installed from" in refusal(shell)
    for folder, shim in (("dist", b"another"), ("cache/pip/wheels/ab", OLD_SHIM)):
        wheel = shell.folder / folder / "mulligan-0.1.0-cp310-abi3-linux_x86_64.whl"
        wheel.parent.mkdir(parents=True)
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(str(SHIM), shim)
    assert f"{Path(sys.executable).parent}" in (said := refusal(shell))
    assert f"-m pip install --no-deps --upgrade --target {site} {wheel}`" in said


def test_format_1_is_not_handed_to_another_users_installation(shell):
    of_format_1(shell.folder, shell.folder / "old/python")
    give_away(shell.folder / "old/python")
    assert "belongs to another user; if you trust it, run `" in refusal(shell)


def test_format_1_without_its_processes_is_refused_with_the_way_out(shell):
    copy_of(1, shell.folder)
    said = refusal(shell)
    assert "another build of Mulligan" in said and "mulligan export" in said
