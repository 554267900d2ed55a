// What the sizes of cuDNN's host arguments depend on. Each gives 0 for what the library will reject.
#pragma once
#include "math_libraries.h"
#include "objects.h"

size_t element_bytes(cudnnDataType_t type);
size_t scale_bytes(cudnnTensorDescriptor_t tensor);
size_t batch_of(cudnnTensorDescriptor_t activations);
size_t sum_of(const int *lengths, size_t count);
