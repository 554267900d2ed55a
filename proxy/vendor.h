// The vendor's headers, as plain C.
#pragma once

// The half-precision headers need a C++ support package, and no call that we forward needs them.
#define __CUDA_FP16_H__ // NOLINT(bugprone-reserved-identifier)
#define __CUDA_BF16_H__ // NOLINT(bugprone-reserved-identifier)

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nccl.h>
