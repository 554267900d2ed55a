// Those of cuDNN's older calls that do more than their arguments show.
#include "cudnn_descriptors.h"

enum { TENSOR_TYPE = 1, TENSOR_RANK, TENSOR_SIZES }; // in cudnnSetTensorNdDescriptor

size_t element_bytes(cudnnDataType_t type) {
    switch (type) {
    case CUDNN_DATA_DOUBLE:
    case CUDNN_DATA_INT64:
        return 8;
    case CUDNN_DATA_FLOAT:
    case CUDNN_DATA_INT32:
    case CUDNN_DATA_UINT32:
    case CUDNN_DATA_FAST_FLOAT_FOR_FP8:
        return 4;
    case CUDNN_DATA_HALF:
    case CUDNN_DATA_BFLOAT16:
        return 2;
    default:
        return 1;
    }
}

static const mg_item *description_of(cudnnTensorDescriptor_t tensor) {
    object *found;
    return find_object(tensor, &found) ? NULL
                                       : next_call(&found->recipe, NULL, MG_FN_cudnnSetTensorNdDescriptor);
}

size_t scale_bytes(cudnnTensorDescriptor_t tensor) {
    const mg_item *call = description_of(tensor);
    return call && item_word(argument_of(call, TENSOR_TYPE)) == CUDNN_DATA_DOUBLE ? 8 : 4;
}

size_t batch_of(cudnnTensorDescriptor_t activations) {
    const mg_item *call = description_of(activations), *sizes = call ? argument_of(call, TENSOR_SIZES) : NULL;
    return sizes && sizes->kind == MG_HOST && sizes->bytes > sizeof(int) ? (size_t)((int *)(sizes + 1))[1]
                                                                         : 0;
}

size_t sum_of(const int *lengths, size_t count) {
    size_t sum = 0;
    for (size_t i = 0; lengths && i < count; i++)
        sum += (size_t)lengths[i];
    return sum;
}

EXPORT cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *streamId) {
    object *found;
    if (!streamId || find_object(handle, &found))
        return CUDNN_STATUS_BAD_PARAM;
    *streamId = found->stream;
    return CUDNN_STATUS_SUCCESS;
}

// Seeding the states is work, and must happen once. Whoever builds the descriptor later only restores it.
static cudaError_t set_dropout(const argument arguments[6], bool has_states) {
    object *dropout;
    TRY(find_object((void *)arguments[0].value, &dropout));
    remove_calls(&dropout->recipe, MG_FN_cudnnSetDropoutDescriptor);
    remove_calls(&dropout->recipe, MG_FN_cudnnRestoreDropoutDescriptor);
    if (!has_states)
        return describe(&(library_call){MG_FN_cudnnSetDropoutDescriptor, 6, arguments});
    TRY(log_library(&(library_call){MG_FN_cudnnSetDropoutDescriptor, 6, arguments}));
    return describe(&(library_call){MG_FN_cudnnRestoreDropoutDescriptor, 6, arguments});
}

EXPORT cudnnStatus_t cudnnSetDropoutDescriptor(cudnnDropoutDescriptor_t dropoutDesc, cudnnHandle_t handle,
                                               float dropout, void *states, size_t stateSizeInBytes,
                                               unsigned long long seed) {
    const argument arguments[] = {OBJECT(dropoutDesc), OBJECT(handle),          VALUE(double_bits(dropout)),
                                  ADDRESS(states),     VALUE(stateSizeInBytes), VALUE(seed)};
    return library_status(CUDNN, set_dropout(arguments, states != NULL));
}

// The answer is a place within the weights, whose address changes from step to step for their gradients.
// So it is asked for one fixed address. Each descriptor's recipe becomes the question that fills it in.
static cudaError_t find_weights(argument arguments[10], const char *weights, void **addresses[2]) {
    enum { BASE = 4, MATRIX = 6, BIAS = 8 };
    object *filled[2] = {0};
    OWNED items blank = {0};
    uint64_t found[2] = {0};
    TRY(attach());
    arguments[BASE] = VALUE(attachment.channel->arena);
    for (int i = 0; i < 2; i++) {
        argument *descriptor = &arguments[i ? BIAS : MATRIX];
        descriptor[1] = RESULT(&found[i], sizeof *found);
        if (!descriptor->value)
            continue;
        TRY(find_object((void *)descriptor->value, &filled[i]));
        remove_calls(&filled[i]->recipe, MG_FN_cudnnSetTensorNdDescriptor);
        remove_calls(&filled[i]->recipe, MG_FN_cudnnGetRNNWeightParams);
        if (!blank.size)
            add_object(&blank, filled[i]);
        *descriptor = ITEMS(blank);
    }
    const library_call call = {MG_FN_cudnnGetRNNWeightParams, 10, arguments};
    TRY(ask_library(&call));
    for (int i = 0; i < 2; i++) {
        if (addresses[i])
            *addresses[i] = found[i] ? (void *)((uint64_t)weights + found[i] - arguments[BASE].value) : NULL;
        if (!filled[i])
            continue;
        arguments[i ? BIAS : MATRIX] = SELF;
        TRY(add_call(&filled[i]->recipe, &call, NULL));
        arguments[i ? BIAS : MATRIX] = ITEMS(blank);
    }
    return cudaSuccess;
}

EXPORT cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t rnnDesc,
                                             int32_t pseudoLayer, size_t weightSpaceSize,
                                             const void *weightSpace, int32_t linLayerID,
                                             cudnnTensorDescriptor_t mDesc, void **mAddr,
                                             cudnnTensorDescriptor_t bDesc, void **bAddr) {
    argument arguments[] = {OBJECT(handle), OBJECT(rnnDesc),   VALUE(pseudoLayer), VALUE(weightSpaceSize),
                            VALUE(0),       VALUE(linLayerID), OBJECT(mDesc),      VALUE(0),
                            OBJECT(bDesc),  VALUE(0)};
    return library_status(CUDNN, find_weights(arguments, weightSpace, (void **[]){mAddr, bAddr}));
}
