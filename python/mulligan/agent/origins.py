"""What the process tree tells of a new trainer. coordinator/roles.py decides by it whether that is a rank."""

from collections.abc import Mapping

from mulligan.host import processes
from mulligan.protocol.orders import Origin

RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
_IDENTITY = (*(name for pair in RANK_VARIABLES for name in pair), "LOCAL_RANK")
_LOADER_WORKER = "pt_data_worker"  # as PyTorch names them


def origin_of(pid: int, variables: Mapping[str, str]) -> Origin:
    ancestors, identity = processes.ancestors(pid), _identity(variables)
    # A shell that passes the variables on is no rank, and a launcher does not have them itself.
    inherits_rank = any(identity) and any(
        _identity(processes.first_environment(each)) == identity and _has_torch(each) for each in ancestors
    )
    return Origin(tuple(ancestors), processes.name_of(pid) == _LOADER_WORKER, inherits_rank)


def _identity(variables: Mapping[str, str]) -> list[str | None]:
    return [variables.get(name) for name in _IDENTITY]


def _has_torch(pid: int) -> bool:
    return any(path.endswith("/libtorch_python.so") for path in processes.mapped_files(pid))
