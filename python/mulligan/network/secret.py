"""Finds the secret that a job's nodes share."""

import codecs
import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from mulligan.errors import MulliganError

VARIABLE = "MULLIGAN_SECRET"
_SHORTEST = 32
_LONGEST = 64 << 10
_OPEN_TO_OTHERS = 0o066
_FROM_EDITORS = b"\r\0" + codecs.BOM_UTF8 + codecs.BOM_UTF16
"""The bytes by which the same ASCII text differs between line endings and between Unicode's encodings."""


def load(path: Path | None) -> bytes:
    """From the path, or the environment, or the user's own file, which is made at first use."""
    if path is None and VARIABLE in os.environ:
        return _checked(os.fsencode(os.environ[VARIABLE]), VARIABLE)
    if path is None:
        folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        path = Path(folder, "mulligan", "secret")
        if not os.path.lexists(path):
            _create(path)
    return _checked(_read(path), str(path))


def _create(path: Path) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".secret-") as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            # Unlike a rename, a link never replaces what another node has made, even on NFS.
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    except OSError as error:
        raise MulliganError(
            f"cannot make a secret at {path}: {error.strerror}; give one with --secret-file or {VARIABLE}"
        ) from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_mode & _OPEN_TO_OTHERS and not _is_kubernetes_volume(path):
                raise MulliganError(f"other users have access to the secret in {path}; run `chmod 600` on it")
            return file.read(_LONGEST + 1)
    except OSError as error:
        raise MulliganError(f"cannot read the secret in {path}: {error.strerror}") from None


def _is_kubernetes_volume(path: Path) -> bool:
    """Its files are readable by all, but only the pod sees them. They lie where `..data` points."""
    folder = path.resolve().parent
    return (folder.parent / "..data").resolve() == folder and folder.name != "..data"


def _checked(secret: bytes, source: str) -> bytes:
    if len(secret) > _LONGEST:
        raise MulliganError(f"the secret in {source} is over {_LONGEST >> 10} KiB; is this the right one?")
    if len(secret := secret.translate(None, _FROM_EDITORS).strip()) < _SHORTEST:
        raise MulliganError(
            f"the secret in {source} has under {_SHORTEST} characters; make one with `openssl rand -hex 32`"
        )
    return secret
