"""cuBLAS's solvers and its batches of pointers. The handles and the other products are in `simulator/`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from mulligan_sim.libraries import client, cusolver, jobs, lapack
from mulligan_sim.libraries.calls import Pointer, implements
from mulligan_sim.libraries.client import require, support
from mulligan_sim.libraries.cusolver import Problem


def _routine(names: str, function: Callable[..., Any], infos: str = "") -> Callable[[Problem], None]:
    """`infos` names the array on the device that has each problem's outcome."""

    def register(problem: Problem) -> None:
        @implements(f"cublas[SDCZ]({names})")
        def run(given: Any) -> None:
            c = cusolver.plainly(given)
            device, stream, c.scalars_on_device = client.blas_state(c.handle)
            batch = getattr(c, "batchsize", getattr(c, "batchcount", 1))
            require(batch >= 0, "the batch is negative")
            problems = [problem(c, index) for index in range(batch)]
            outcomes = getattr(given, infos, None)
            handle = SimpleNamespace(device=device, stream=stream)
            jobs.enqueue(
                handle, lapack.each, function, problems, outcomes.vector(batch) if outcomes else None
            )
            if infos != "info" and hasattr(given, "info"):
                given.info.set(0)  # on the host: no parameter was wrong

    return register


def _scalar(c: Any, pointer: Pointer) -> Any:
    return pointer.vector(1) if c.scalars_on_device else pointer.scalar(pointer.dtype)


@_routine("trsm_v2|trsmBatched", lapack.trsm)
def _trsm(c: Any, index: int) -> tuple[Any, ...]:
    left = c.side.endswith("LEFT")
    order = c.m if left else c.n
    matrices = c.a.matrix(order, order, c.lda, index), c.b.matrix(c.m, c.n, c.ldb, index)
    return *matrices, _scalar(c, c.alpha), left, cusolver.is_upper(c), c.trans[-1], "NON" not in c.diag


@_routine("getrfBatched", lapack.getrf, infos="info")
def _getrf(c: Any, index: int) -> tuple[Any, ...]:
    return c.a.matrix(c.n, c.n, c.lda, index), c.p.vector(c.n, index) if c.p else None


@_routine("gelsBatched", lapack.gels, infos="devInfoArray")
def _gels(c: Any, index: int) -> tuple[Any, ...]:
    support(c.trans == "CUBLAS_OP_N" and c.m >= c.n, "a transposed or underdetermined system")
    return c.a.matrix(c.m, c.n, c.lda, index), c.c.matrix(c.m, c.nrhs, c.ldc, index)


@_routine("gemmBatched", lapack.gemm)
def _gemm(c: Any, index: int) -> tuple[Any, ...]:
    a = c.a.matrix(*(c.m, c.k)[:: 1 if c.transa[-1] == "N" else -1], c.lda, index)
    b = c.b.matrix(*(c.k, c.n)[:: 1 if c.transb[-1] == "N" else -1], c.ldb, index)
    scales = _scalar(c, c.alpha), _scalar(c, c.beta)
    return a, b, c.c.matrix(c.m, c.n, c.ldc, index), c.transa[-1] + c.transb[-1], *scales


_routine("getrsBatched", lapack.getrs)(cusolver.getrs)
_routine("geqrfBatched", lapack.geqrf)(cusolver.geqrf)
