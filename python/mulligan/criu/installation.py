"""Where a CRIU is, and how to run it."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

from mulligan.errors import Unavailable

UNPACKED = Path(sys.prefix) / "lib" / "mulligan-criu"
UNPACK_COMMAND = "python -m mulligan.criu.unpack"
PROGRAM = "usr/sbin/criu"
_PYCRIU = "usr/lib/python3/dist-packages/pycriu"


@dataclass(frozen=True)
class Installation:
    command: tuple[str, ...]
    pycriu: Path

    @classmethod
    def at(cls, path: Path) -> "Installation":
        """`path` is a criu program, or a folder of unpacked packages."""
        path = path.absolute()
        if path.is_file():
            return cls((str(path),), _any_pycriu())
        # Its libraries need a newer libc than the system's, and so that libc's loader.
        loader = next(path.glob("usr/lib/*-linux-gnu*/ld-linux*"), None)
        if loader is None or not (path / PROGRAM).is_file():
            raise Unavailable("it is neither a criu program nor a folder with an unpacked one")
        return cls((str(loader), "--library-path", str(loader.parent), str(path / PROGRAM)), path / _PYCRIU)


def _any_pycriu() -> Path:
    spec = importlib.util.find_spec("pycriu")
    importable = map(Path, spec.submodule_search_locations or ()) if spec else ()
    for folder in (*importable, UNPACKED / _PYCRIU, Path("/", _PYCRIU)):
        if (folder / "rpc_pb2.py").is_file():
            return folder
    raise Unavailable("its Python package, pycriu, is not installed")
