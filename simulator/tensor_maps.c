/* TMA descriptors. Their bytes mean nothing, but they depend on every argument. */
#include "sim.h"

enum { MOST_DIMENSIONS = 5, MOST_BOX = 256 };

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
    LOCKED;
    TRY(enter());
    if (!map || (uintptr_t)map % 64 || (uintptr_t)address % 16 || !rank || rank > MOST_DIMENSIONS)
        return CUDA_ERROR_INVALID_VALUE;
    *map = (CUtensorMap){{(uintptr_t)address, type, rank, interleave, swizzle, promotion, fill}};
    for (cuuint32_t i = 0; i < rank; i++) {
        cuuint64_t stride = i ? strides[i - 1] : 0;
        if (!sizes[i] || stride % 16 || !box[i] || box[i] > MOST_BOX || !steps[i])
            return CUDA_ERROR_INVALID_VALUE;
        map->opaque[8 + i] = mix(mix(mix(mix(sizes[i]) + stride) + box[i]) + steps[i]);
    }
    return CUDA_SUCCESS;
}
