// CUDA_LAUNCH_BLOCKING. The trainer waits for each launch. The proxy never does, since it could then neither
// abort a collective nor serve another thread.
#include "graphs.h"

bool launches_block;

void read_launch_blocking(void) {
    const char *setting = getenv("CUDA_LAUNCH_BLOCKING");
    launches_block = setting && strtol(setting, NULL, 10);
}

cudaError_t await_launch(uint32_t stream) {
    return capture_id(stream) ? cudaSuccess : await_work(stream_slot(stream), log_fence(stream));
}
