"""How the hooks attach to PyTorch: which of its private names exist, and how its functions are wrapped."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from mulligan.hooks.shim import lib
from mulligan.job import torch_names

AnyFunction = Callable[..., Any]
Function = TypeVar("Function", bound=AnyFunction)


def report(problem: str, name: str, detail: str) -> None:
    lib.mulligan_report(problem.encode(), name.encode(), detail.encode())


PROBE = torch_names.Probe(torch_names.HOOKS, str(torch.__version__), report)


def untraced(function: Function) -> Function:
    """Hides it from Dynamo, which would break its graph or drop the hook. This does not import Dynamo."""
    return cast(Function, torch._compile._disable_dynamo(function))


def uncompiled(function: Function) -> Function:
    """Keeps Dynamo from compiling it as the script's code. Unlike `untraced`, this adds nothing to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def wrap(owner: object, name: str, around: AnyFunction) -> None:
    """Replaces a function with `around`, which gets the original and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


@dataclass
class LateWrap:
    """A `wrap` for parts of PyTorch that are slow to import, and that most scripts never use."""

    module: str
    owner: str
    method: str
    around: AnyFunction
    done: bool = False

    def attempt(self) -> None:
        """Does nothing until the script has imported the module."""
        if not self.done and (owner := getattr(sys.modules.get(self.module), self.owner, None)):
            wrap(owner, self.method, self.around)
            self.done = True
