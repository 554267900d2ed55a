"""This process's environment variables."""

import os
from collections.abc import Mapping


def replace(wanted: Mapping[str, str], prefix: str = "") -> None:
    """All that begin with `prefix`. Only what differs is touched: a library's threads may be reading them."""
    for name in [each for each in os.environ if each.startswith(prefix) and each not in wanted]:
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})
