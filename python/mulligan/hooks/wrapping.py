"""How the hooks get around PyTorch's functions."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Dynamo would break its graph at a foreign call, or drop the hook. This does not import it early."""
    return cast(Function, torch._compile._disable_dynamo(function))


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


@dataclass
class LateWrap:
    """For parts of PyTorch that are slow to import, and that most scripts never use."""

    module: str
    owner: str
    method: str
    around: Callable[..., Any]
    done: bool = False

    def attempt(self) -> None:
        """Does nothing until the script has imported the module."""
        if not self.done and (owner := getattr(sys.modules.get(self.module), self.owner, None)):
            wrap(owner, self.method, self.around)
            self.done = True
