"""The arithmetic of cuSOLVER and of cuBLAS's solvers, one matrix at a time and in place, as LAPACK has it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def each(function: Callable[..., int | None], problems: list[tuple[Any, ...]], info: Tensor | None) -> None:
    """A function's result is its problem's entry in `info`."""
    outcomes = [function(*problem) or 0 for problem in problems]
    if info is not None:
        info.copy_(torch.tensor(outcomes[: len(info)]))


def operate(matrix: Tensor, operation: str) -> Tensor:
    return {"N": matrix, "T": matrix.mT, "C": matrix.mH}[operation]


def _triangle(matrix: Tensor, upper: bool) -> Tensor:
    ones = torch.ones_like(matrix, dtype=torch.bool)
    return ones.triu() if upper else ones.tril()


def potrf(a: Tensor, upper: bool) -> int:
    factor, info = torch.linalg.cholesky_ex(a, upper=upper)
    a.copy_(factor.where(_triangle(a, upper), a))
    return int(info)


def potrs(a: Tensor, b: Tensor, upper: bool) -> None:
    b.copy_(torch.cholesky_solve(b, a, upper))


def getrf(a: Tensor, pivots: Tensor | None) -> int:
    if pivots is not None:
        factors, order, info = torch.linalg.lu_factor_ex(a)
        a.copy_(factors)
        pivots.copy_(order)
        return int(info)
    for k in range(min(a.shape)):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, k + 1 :]
    return next((k + 1 for k, pivot in enumerate(a.diagonal().tolist()) if pivot == 0), 0)


def getrs(a: Tensor, pivots: Tensor | None, b: Tensor, operation: str) -> None:
    order = torch.arange(1, len(a) + 1, dtype=torch.int32) if pivots is None else pivots
    b.copy_(torch.linalg.lu_solve(a.conj() if operation == "T" else a, order, b, adjoint=operation != "N"))


def sytrf(a: Tensor, pivots: Tensor) -> int:
    factors, order, info = torch.linalg.ldl_factor_ex(a)
    a.copy_(factors.where(_triangle(a, False), a))
    pivots.copy_(order)
    return int(info)


def sytrs(a: Tensor, pivots: Tensor, b: Tensor) -> None:
    b.copy_(torch.linalg.ldl_solve(a, pivots.int(), b))


def geqrf(a: Tensor, tau: Tensor) -> None:
    for target, result in zip((a, tau), torch.geqrf(a), strict=True):
        target.copy_(result)


def orgqr(a: Tensor, tau: Tensor) -> None:
    a.copy_(torch.linalg.householder_product(a, tau))


def ormqr(a: Tensor, tau: Tensor, c: Tensor, left: bool, transpose: bool) -> None:
    c.copy_(torch.ormqr(a, tau, c, left, transpose))


def gels(a: Tensor, c: Tensor) -> int:
    reflectors, tau = torch.geqrf(a)
    a.copy_(reflectors)
    c.copy_(torch.ormqr(a, tau, c, transpose=True))
    rank = a.size(1)
    trsm(a[:rank], c[:rank], 1, True, True, "N", False)
    return next((k + 1 for k, pivot in enumerate(a.diagonal().tolist()) if pivot == 0), 0)


def trsm(a: Tensor, b: Tensor, alpha: Any, left: bool, upper: bool, operation: str, unit: bool) -> None:
    a, upper = operate(a, operation), upper == (operation == "N")
    b.copy_(torch.linalg.solve_triangular(a, b * alpha, upper=upper, left=left, unitriangular=unit))


def gemm(a: Tensor, b: Tensor, c: Tensor, operations: str, alpha: Any, beta: Any) -> None:
    product = alpha * (operate(a, operations[0]) @ operate(b, operations[1]))
    c.copy_(product if beta == 0 else product + beta * c)


def _diverges(a: Tensor, *outputs: Tensor | None) -> bool:
    """The CPU's routines raise, or worse, where the vendor's report that they did not converge."""
    if a.isfinite().all():
        return False
    for output in outputs:
        if output is not None:
            output.fill_(math.nan)
    return True


def gesvd(a: Tensor, s: Tensor, u: Tensor | None, v: Tensor | None, adjoint: bool, destroys: bool) -> int:
    """Gives as many vectors as `u` and `v` have room for. With `adjoint`, V's are rows."""
    if _diverges(a, s, u, v):
        return 1
    full = any(side is not None and min(side.shape) > min(a.shape) for side in (u, v))
    left, values, right = torch.linalg.svd(a, full_matrices=full)
    s.copy_(values[: len(s)])
    if u is not None:
        u.copy_(left[:, : u.size(1)])
    if v is not None:
        v.copy_(right[: len(v)] if adjoint else right.mH[:, : v.size(1)])
    if destroys:
        a.fill_(math.nan)
    return 0


def syevd(a: Tensor, w: Tensor, upper: bool, with_vectors: bool) -> int:
    if _diverges(a.where(_triangle(a, upper), 0), a, w):
        return 1
    values, vectors = torch.linalg.eigh(a, "U" if upper else "L")
    w.copy_(values)
    a.copy_(vectors if with_vectors else a.masked_fill(_triangle(a, upper), math.nan))
    return 0


def geev(a: Tensor, w: Tensor, right: Tensor | None) -> int:
    """In real arrays, imaginary parts follow all of the values, and the real part of a pair's vector."""
    if _diverges(a, w, right):
        return 1
    values, vectors = torch.linalg.eig(a)
    w.copy_(values if w.is_complex() else torch.cat([values.real, values.imag]))
    if right is not None:
        right.copy_(vectors if right.is_complex() else vectors.real.where(values.imag >= 0, -vectors.imag))
    a.fill_(math.nan)
    return 0
