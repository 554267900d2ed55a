"""cuSPARSE's products of a sparse and a dense operand, and its index conversions."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from mulligan_sim.libraries import calls, jobs, lapack
from mulligan_sim.libraries.calls import Object, Pointer, dtype_of, implements
from mulligan_sim.libraries.client import require, support

_WORKSPACE_BYTES = 256


@implements("cusparseSetPointerMode")
def _set_pointer_mode(c: Any) -> None:
    c.handle.set(scalars_on_device=c.mode.endswith("DEVICE"))


@implements(r"cusparseSetMat\w+")
def _describe_matrix(c: Any) -> None:
    setting = list(vars(c).values())[1]
    support(not setting.endswith(("BASE_ONE", "SYMMETRIC", "HERMITIAN")), setting)


@implements("cusparseCreateMatDescr")
def _create_description(c: Any) -> None:
    calls.create(c.descrA)


@implements("cusparseCreate(Coo|Csr)")
def _create_sparse(c: Any) -> None:
    support(c.idxBase.endswith("ZERO"), c.idxBase)
    if compressed := hasattr(c, "csrValues"):
        addresses, types = (c.csrRowOffsets, c.csrColInd, c.csrValues), (c.csrRowOffsetsType, c.csrColIndType)
    else:
        addresses, types = (c.cooRowInd, c.cooColInd, c.cooValues), (c.cooIdxType,) * 2
    lengths = c.rows + 1 if compressed else c.nnz, c.nnz, c.nnz
    parts = zip(addresses, (*types, c.valueType), lengths, strict=True)
    views = [jobs.packed(at, dtype_of(kind), 1, length) for at, kind, length in parts]
    calls.create(c.spMatDescr, shape=(c.rows, c.cols), compressed=compressed, views=views)


@implements("cusparseCsrSetPointers")
def _move_sparse(c: Any) -> None:
    pairs = zip(c.spMatDescr.views, (c.csrRowOffsets, c.csrColInd, c.csrValues), strict=True)
    c.spMatDescr.set(views=[dataclasses.replace(view, address=int(at)) for view, at in pairs])


@implements("cusparseCreateDnMat")
def _create_dense(c: Any) -> None:
    strides = (0, c.ld, 1) if c.order.endswith("ROW") else (0, 1, c.ld)
    calls.create(
        c.dnMatDescr, view=jobs.View(int(c.values), dtype_of(c.valueType), (1, c.rows, c.cols), strides)
    )


@implements("cusparseCreateDnVec")
def _create_vector(c: Any) -> None:
    calls.create(c.dnVecDescr, view=jobs.packed(c.values, dtype_of(c.valueType), 1, c.size, 1))


def _batched(view: jobs.View, count: int, stride: int) -> jobs.View:
    return dataclasses.replace(view, shape=(count, *view.shape[1:]), strides=(stride, *view.strides[1:]))


@implements("cusparseDnMatSetStridedBatch")
def _batch_dense(c: Any) -> None:
    c.dnMatDescr.set(view=_batched(c.dnMatDescr.view, c.batchCount, c.batchStride))


@implements("cusparseCsrSetStridedBatch")
def _batch_sparse(c: Any) -> None:
    strides = c.offsetsBatchStride, c.columnsValuesBatchStride, c.columnsValuesBatchStride
    pairs = zip(c.spMatDescr.views, strides, strict=True)
    c.spMatDescr.set(views=[_batched(view, c.batchCount, stride) for view, stride in pairs])


@implements(r"cusparse(SpMM|SpMV|SDDMM)_bufferSize", r"cusparseX(coo|csr)sort_bufferSizeExt")
def _buffer_size(c: Any) -> None:
    list(vars(c).values())[-1].set(_WORKSPACE_BYTES)


def _scales(c: Any, dtype: torch.dtype) -> list[Any]:
    on_device = c.handle.scalars_on_device
    return [jobs.packed(at, dtype, 1) if on_device else at.scalar(dtype) for at in (c.alpha, c.beta)]


def _operation(name: str) -> str:
    return {"NON": "N", "TRANSPOSE": "T", "CONJUGATE": "C"}[name.split("_")[2]]


def _sparse(matrix: Object) -> tuple[Any, ...]:
    return matrix.shape, matrix.compressed, *matrix.views


def _scratch(address: Pointer) -> jobs.View:
    return jobs.workspace(address, _WORKSPACE_BYTES, _WORKSPACE_BYTES)


@implements("cusparseSp(MM|MV)")
def _multiply(c: Any) -> None:
    b, result = (c.matB, c.matC) if hasattr(c, "matB") else (c.vecX, c.vecY)
    operations = _operation(c.opA) + (_operation(c.opB) if hasattr(c, "opB") else "N")
    given = _sparse(c.matA), b.view, result.view, operations, *_scales(c, dtype_of(c.computeType))
    jobs.enqueue(c.handle, _product, *given, scratch=_scratch(c.externalBuffer))


@implements("cusparseSDDMM_preprocess")
def _preprocess(c: Any) -> None:
    require(c.handle and c.matC.compressed, "the handle is null, or the result is not compressed")


@implements("cusparseSDDMM")
def _sample(c: Any) -> None:
    given = c.matA.view, c.matB.view, _sparse(c.matC), _operation(c.opA) + _operation(c.opB)
    jobs.enqueue(
        c.handle, _sampled, *given, *_scales(c, dtype_of(c.computeType)), scratch=_scratch(c.externalBuffer)
    )


@implements(r"cusparse[SDCZ]bsr(mm|mv)")
def _multiply_blocks(c: Any) -> None:
    support(_operation(c.transA) == "N", "a transposed matrix of blocks")
    if hasattr(c, "x"):
        size, inner, operation = c.blockDim, c.nb, "N"
        b, result = c.x.matrix(inner * size, 1, inner * size), c.y.matrix(c.mb * size, 1, c.mb * size)
    else:
        size, inner, operation = c.blockSize, c.kb, _operation(c.transB)
        b = c.B.matrix(*(inner * size, c.n)[:: 1 if operation == "N" else -1], c.ldb)
        result = c.C.matrix(c.mb * size, c.n, c.ldc)
    blocks = jobs.packed(c.bsrSortedValA, result.dtype, c.nnzb, size, size)
    indices = c.bsrSortedRowPtrA.vector(c.mb + 1), c.bsrSortedColIndA.vector(c.nnzb)
    given = *indices, blocks, c.dirA.endswith("ROW"), b, operation, result
    jobs.enqueue(c.handle, _block_product, *given, *_scales(c, result.dtype))


@implements("cusparseXcoo2csr")
def _compress(c: Any) -> None:
    support(c.idxBase.endswith("ZERO"), c.idxBase)
    jobs.enqueue(c.handle, _offsets, c.cooRowInd.vector(c.nnz), c.csrSortedRowPtr.vector(c.m + 1))


@implements("cusparseCreateIdentityPermutation")
def _identity(c: Any) -> None:
    jobs.enqueue(c.handle, _count_up, c.p.vector(c.n))


@implements("cusparseXcoosortByRow", "cusparseXcsrsort")
def _sort(c: Any) -> None:
    compressed = hasattr(c, "csrRowPtrA")
    rows = c.csrRowPtrA.vector(c.m + 1) if compressed else c.cooRowsA.vector(c.nnz)
    columns = (c.csrColIndA if compressed else c.cooColsA).vector(c.nnz)
    given = compressed, rows, columns, c.P.vector(c.nnz), c.n
    jobs.enqueue(c.handle, _sorted, *given, scratch=_scratch(c.pBuffer))


def _rows(compressed: bool, rows: Tensor) -> Tensor:
    return torch.repeat_interleave(rows.diff().long()) if compressed else rows.long()


def _product(a: tuple[Any, ...], b: Tensor, result: Tensor, operations: str, alpha: Any, beta: Any) -> None:
    shape, compressed, rows, columns, values = a
    dense = torch.zeros(len(values), *shape, dtype=jobs.wide(values).dtype)
    for index, matrix in enumerate(dense):
        places = _rows(compressed, rows[index]), columns[index].long()
        matrix.index_put_(places, jobs.wide(values[index]), accumulate=True)
    product = lapack.operate(dense, operations[0]) @ lapack.operate(jobs.wide(b), operations[1])
    jobs.blend(result, product, alpha, beta)


def _sampled(a: Tensor, b: Tensor, result: tuple[Any, ...], operations: str, alpha: Any, beta: Any) -> None:
    _, compressed, rows, columns, values = result
    whole = lapack.operate(jobs.wide(a), operations[0]) @ lapack.operate(jobs.wide(b), operations[1])
    for index, matrix in enumerate(whole):
        jobs.blend(values[index], matrix[_rows(compressed, rows[index]), columns[index].long()], alpha, beta)


def _block_product(
    rows: Tensor, columns: Tensor, blocks: Tensor, by_row: bool, b: Tensor, *rest: Any
) -> None:
    operation, result, alpha, beta = rest
    b = lapack.operate(b, operation)
    a = torch.sparse_bsr_tensor(rows, columns, blocks if by_row else blocks.mT, (len(result), len(b)))
    jobs.blend(result, a.to_dense() @ b, alpha, beta)


def _offsets(rows: Tensor, offsets: Tensor) -> None:
    offsets.copy_(torch.searchsorted(rows, torch.arange(len(offsets), dtype=rows.dtype)))


def _count_up(places: Tensor) -> None:
    places.copy_(torch.arange(len(places)))


def _sorted(compressed: bool, rows: Tensor, columns: Tensor, places: Tensor, width: int) -> None:
    order = (_rows(compressed, rows) * width + columns).argsort(stable=True)
    for part in (columns, places) if compressed else (rows, columns, places):
        part.copy_(part[order])
