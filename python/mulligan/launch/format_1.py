"""A checkpoint of format 1 carries no build. It needs the installation that wrote it, at the same path."""

import contextlib
import hashlib
import json
import os
import shlex
import sys
import urllib.parse
import zipfile
from importlib import metadata
from pathlib import Path

from mulligan.checkpoints.manifest import PROCESSES
from mulligan.checkpoints.store import Checkpoint
from mulligan.errors import MulliganError
from mulligan.host import disks
from mulligan.job import build_store
from mulligan.job.build_store import SHIM

TREE = f"{PROCESSES}/tree.json"
_COMMIT = "427ca25"
_MAIN = (
    "import sys; sys.path = [sys.argv.pop(1), *filter(None, sys.path)];"
    " from mulligan.cli.app import main; main()"
)


def command_for(checkpoint: Checkpoint) -> list[str]:
    """The `mulligan` program of that installation. Its last word is the installation's folder."""
    root, shim = _root_of(checkpoint), checkpoint.manifest.builds["shim"]
    problem = f"its processes hold another build of Mulligan (commit {_COMMIT})"
    if root is None or not _is_unchanged(root, shim):
        where = f", which is no longer in {root}" if root else ""
        raise MulliganError(
            f"{problem}{where}; restore it with {_way_back(root, shim)} and resume again,"
            " or take the weights out with `mulligan export`"
        )
    disks.check_trusted(checkpoint.path.stat())
    python = _python_of(root)
    if not {path.stat().st_uid for path in (root, root / SHIM, python)} <= {0, os.geteuid()}:
        own = shlex.join([str(python), "-m", "mulligan", *sys.argv[1:]])
        raise MulliganError(f"{problem}, and {root} belongs to another user; if you trust it, run `{own}`")
    return [str(python), "-c", _MAIN, str(root)]


def _root_of(checkpoint: Checkpoint) -> Path | None:
    """From the files that the processes had mapped."""
    try:
        mapped = json.loads((checkpoint.path / TREE).read_bytes())["read"]
    except (OSError, ValueError):
        return None
    roots = (path.removesuffix(f"/{SHIM}") for path, _ in mapped if path.endswith(f"/{SHIM}"))
    return next(map(Path, roots), None)


def _is_unchanged(root: Path, shim: str) -> bool:
    """A checkout that has been updated has its old shim until it is built again."""
    try:
        source = (root / "mulligan/checkpoints/manifest.py").read_bytes()
        return b"\nFORMAT = 1\n" in source and disks.sha256_of(root / SHIM) == shim
    except OSError:
        return False


def _is_checkout(root: Path) -> bool:
    return root.name == "python"


def _python_of(root: Path) -> Path:
    """The one that has its dependencies. An installed package is in PREFIX/lib/pythonX.Y/site-packages."""
    prefix = root.parent.parent.parent
    python = root.parent / ".venv/bin/python" if _is_checkout(root) else prefix / "bin" / root.parent.name
    return python if python.is_file() else Path(sys.executable)


def _way_back(root: Path | None, shim: str) -> str:
    """A shim holds the paths that it was built with. `make setup` repeats them; `pip install .` does not."""
    if root is None:
        return f"`git checkout {_COMMIT} && make setup` in the folder that it was built in"
    if _is_checkout(root):
        checkout, source = str(root.parent), _own_source()
        steps = [["git", "-C", checkout, "checkout", _COMMIT], ["make", "-C", checkout, "setup"]]
        if not (root.parent / ".git").exists():
            repository = str(source) if source and (source / ".git").exists() else "REPOSITORY"
            aside = [["mv", checkout, f"{checkout}.newer"]] if root.parent.exists() else []
            steps = [*aside, ["git", "clone", repository, checkout], *steps]
        return f"`{' && '.join(map(shlex.join, steps))}`"
    wheel = _find_wheel(shim)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--force-reinstall", str(wheel or "WHEEL")]
    if root != build_store.root():
        pip[-2:-1] = ["--upgrade", "--target", str(root)]
    return f"`{shlex.join(pip)}`" + ("" if wheel else ", for the wheel that it was installed from,")


def _own_source() -> Path | None:
    """The folder, or that of the wheel, from which this release was installed."""
    if _is_checkout(build_store.root()):
        return build_store.root().parent
    url = json.loads(metadata.distribution("mulligan").read_text("direct_url.json") or "{}").get("url", "")
    if not url.startswith("file://"):
        return None
    path = Path(urllib.parse.unquote(url.removeprefix("file://")))
    return path if path.is_dir() else path.parent


def _find_wheel(shim: str) -> Path | None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pip/wheels")
    folders = [each / name for each in filter(None, (Path.cwd(), _own_source())) for name in ("", "dist")]
    wheels = [wheel for folder in folders for wheel in folder.glob("mulligan-*.whl")]
    for wheel in (*wheels, *cache.rglob("mulligan-*.whl")):
        with contextlib.suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(wheel) as archive:
            if hashlib.sha256(archive.read(str(SHIM))).hexdigest() == shim:
                return wheel
    return None
