"""The `__main__.py` of a build's copy. `python FOLDER ARGUMENTS` is that build's `mulligan ARGUMENTS`.

Every later release starts this build so. It may name a folder of other versions of the dependencies in
MULLIGAN_DEPENDENCIES, and the argument `--try-dependencies` only finds out whether they suit this build.
"""

import importlib
import os
import pkgutil
import sys

_USERS_OF_DEPENDENCIES = ("agent", "coordinator", "launch", "network", "rpc")

if __name__ == "__main__":
    sys.modules.pop("mulligan", None)  # within a job, that job's is loaded
    if dependencies := os.environ.pop("MULLIGAN_DEPENDENCIES", None):
        sys.path.insert(1, dependencies)
    if sys.argv[1:] == ["--try-dependencies"]:
        for name in _USERS_OF_DEPENDENCIES:
            package = importlib.import_module(f"mulligan.{name}")
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)
        sys.argv[1:] = ["resume", "--help"]
    from mulligan.cli.app import main

    main()
