"""cuSOLVER's dense routines: typed, batched and 64-bit."""

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from mulligan_sim.libraries import client, jobs, lapack
from mulligan_sim.libraries.calls import implements
from mulligan_sim.libraries.client import require, support

Problem = Callable[
    [Any, int], tuple[Any, ...]
]  # from a call and a place in its batch to `lapack`'s arguments
_HOST_BYTES = 96
_LARGEST_JACOBI_BATCH = 32


def plainly(c: Any) -> Any:
    """The header has several names for one thing. Untyped pointers get the type that comes with them."""
    names = {
        re.sub(r"^d_|^dev|(?<=work)space$|array$", "", name.lower()): value for name, value in vars(c).items()
    }
    for name, value in names.items():
        if f"datatype{name}" in names:
            names[name] = value.typed(names[f"datatype{name}"])
    return SimpleNamespace(**names)


def _work_elements(c: Any) -> int:
    require(c.handle and min(getattr(c, "m", 0), c.n) >= 0, "the handle is null, or a size is negative")
    return int(32 + getattr(c, "m", 0) + c.n)


@implements(r"cusolverDn[SDCZX]\w+_bufferSize")
def _buffer_size(c: Any) -> None:
    c = plainly(c)
    if hasattr(c, "lwork"):
        c.lwork.set(_work_elements(c))
    else:
        c.workspaceinbytesondevice.set(16 * _work_elements(c))
        c.workspaceinbytesonhost.set(_HOST_BYTES)


def _scratch(c: Any) -> jobs.View | None:
    if hasattr(c, "bufferonhost"):
        require(c.workspaceinbytesonhost >= _HOST_BYTES, "the work area on the host is too small")
        client.write(c.bufferonhost, b"\xff" * _HOST_BYTES)
        return jobs.workspace(c.bufferondevice, c.workspaceinbytesondevice, 16 * _work_elements(c))
    if not hasattr(c, "work"):
        return None
    element, needed = c.work.dtype.itemsize, _work_elements(c)
    return jobs.workspace(c.work, element * getattr(c, "lwork", needed), element * needed)


def _routine(
    names: str, function: Callable[..., Any], one_info: bool = False
) -> Callable[[Problem], Problem]:
    def register(problem: Problem) -> Problem:
        @implements(f"cusolverDn[SDCZX]({names})")
        def run(c: Any) -> None:
            c = plainly(c)
            batch = getattr(c, "batchsize", 1)
            require(batch > 0, "the batch is empty")
            problems = [problem(c, index) for index in range(batch)]
            info = c.info.vector(1 if one_info else batch)
            jobs.enqueue(c.handle, lapack.each, function, problems, info, scratch=_scratch(c))

        return problem

    return register


def is_upper(c: Any) -> bool:
    require(not c.uplo.endswith("FULL"), "a triangle must be chosen")
    return bool(c.uplo.endswith("UPPER"))


def _with_vectors(mode: str) -> bool:
    return mode == "CUSOLVER_EIG_MODE_VECTOR"


@implements(r"cusolverDnX(gesvdj|syevj)Set(MaxSweeps|SortEig|Tolerance)")
def _tune(c: Any) -> None:
    """The CPU's routines always converge, and always sort."""
    require(c.info, "the parameters are null")


@_routine("potrf|potrfBatched", lapack.potrf)
def _potrf(c: Any, index: int) -> tuple[Any, ...]:
    return c.a.matrix(c.n, c.n, c.lda, index), is_upper(c)


@_routine("potrs|potrsBatched", lapack.potrs, one_info=True)
def _potrs(c: Any, index: int) -> tuple[Any, ...]:
    support(c.nrhs == 1 or not hasattr(c, "batchsize"), "a batch with several right-hand sides")
    return c.a.matrix(c.n, c.n, c.lda, index), c.b.matrix(c.n, c.nrhs, c.ldb, index), is_upper(c)


@_routine("getrf", lapack.getrf)
def _getrf(c: Any, _: int) -> tuple[Any, ...]:
    return c.a.matrix(c.m, c.n, c.lda), c.ipiv.vector(min(c.m, c.n)) if c.ipiv else None


@_routine("getrs", lapack.getrs)
def getrs(c: Any, index: int) -> tuple[Any, ...]:
    pivots = c.ipiv.vector(c.n, index) if c.ipiv else None
    return c.a.matrix(c.n, c.n, c.lda, index), pivots, c.b.matrix(c.n, c.nrhs, c.ldb, index), c.trans[-1]


@_routine("sytrf", lapack.sytrf)
def _sytrf(c: Any, _: int) -> tuple[Any, ...]:
    support(not is_upper(c), "the upper triangle")
    return c.a.matrix(c.n, c.n, c.lda), c.ipiv.vector(c.n)


@_routine("sytrs", lapack.sytrs)
def _sytrs(c: Any, _: int) -> tuple[Any, ...]:
    support(not is_upper(c), "the upper triangle")
    return c.a.matrix(c.n, c.n, c.lda), c.ipiv.vector(c.n), c.b.matrix(c.n, c.nrhs, c.ldb)


@_routine("geqrf", lapack.geqrf)
def geqrf(c: Any, index: int) -> tuple[Any, ...]:
    return c.a.matrix(c.m, c.n, c.lda, index), c.tau.vector(min(c.m, c.n), index)


@_routine("orgqr|ungqr", lapack.orgqr)
def _orgqr(c: Any, _: int) -> tuple[Any, ...]:
    require(c.m >= c.n >= c.k, "the sizes are out of order")
    return c.a.matrix(c.m, c.n, c.lda), c.tau.vector(c.k)


@_routine("ormqr|unmqr", lapack.ormqr)
def _ormqr(c: Any, _: int) -> tuple[Any, ...]:
    left = c.side.endswith("LEFT")
    require(c.trans[-1] in ("NC" if c.a.dtype.is_complex else "NT"), f"{c.trans} does not fit the type")
    reflectors = c.a.matrix(c.m if left else c.n, c.k, c.lda)
    return reflectors, c.tau.vector(c.k), c.c.matrix(c.m, c.n, c.ldc), left, c.trans[-1] != "N"


@_routine("gesvd", lapack.gesvd)
def _gesvd(c: Any, _: int) -> tuple[Any, ...]:
    left, right = chr(c.jobu % 256), chr(c.jobvt % 256)
    support(c.m >= c.n and {left, right} <= set("ASN"), "a wide matrix, or this job")
    u = c.u.matrix(c.m, c.m if left == "A" else c.n, c.ldu) if left != "N" else None
    v = c.vt.matrix(c.n, c.n, c.ldvt) if right != "N" else None
    return c.a.matrix(c.m, c.n, c.lda), c.s.vector(c.n), u, v, True, True


@_routine("gesvdj|gesvdjBatched", lapack.gesvd)
def _gesvdj(c: Any, index: int) -> tuple[Any, ...]:
    require(c.params, "the parameters are null")
    require(hasattr(c, "econ") or max(c.m, c.n) <= _LARGEST_JACOBI_BATCH, "the matrices are too large")
    rank, u, v = min(c.m, c.n), None, None
    if _with_vectors(c.jobz):
        thin = getattr(c, "econ", False)
        u = c.u.matrix(c.m, rank if thin else c.m, c.ldu, index)
        v = c.v.matrix(c.n, rank if thin else c.n, c.ldv, index)
    return c.a.matrix(c.m, c.n, c.lda, index), c.s.vector(rank, index), u, v, False, True


@_routine("gesvdaStridedBatched", lapack.gesvd)
def _gesvda(c: Any, index: int) -> tuple[Any, ...]:
    require(c.m >= c.n >= c.rank > 0, "the sizes are out of order")
    support(not c.h_r_nrmf, "the residual")
    u, v = None, None
    if _with_vectors(c.jobz):
        u, v = (
            c.u.matrix(c.m, c.rank, c.ldu, index, c.strideu),
            c.v.matrix(c.n, c.rank, c.ldv, index, c.stridev),
        )
    a = c.a.matrix(c.m, c.n, c.lda, index, c.stridea)
    return a, c.s.vector(c.rank, index, c.strides), u, v, False, False


@_routine("(sy|he)ev(d|j|jBatched)|syevBatched", lapack.syevd)
def _syevd(c: Any, index: int) -> tuple[Any, ...]:
    return c.a.matrix(c.n, c.n, c.lda, index), c.w.vector(c.n, index), is_upper(c), _with_vectors(c.jobz)


@_routine("geev", lapack.geev)
def _geev(c: Any, _: int) -> tuple[Any, ...]:
    support(not _with_vectors(c.jobvl), "a left eigenvector")
    right = c.vr.matrix(c.n, c.n, c.ldvr) if _with_vectors(c.jobvr) else None
    return c.a.matrix(c.n, c.n, c.lda), c.w.vector(c.n if c.w.dtype.is_complex else 2 * c.n), right
