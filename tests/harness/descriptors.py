"""The files that another process holds open."""

import contextlib
import os
import re
from pathlib import Path


def open_files(pid, pattern=""):
    """Their names, by their links. They come and go, as in a standby that is importing its modules."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if re.search(pattern, name := os.readlink(link)):
                found[link] = name
    return found
