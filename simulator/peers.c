/* Peer access: any GPU of the machine can be allowed to reach the memory of any other. */
#include "sim.h"

static uint64_t enabled[MAX_GPUS]; /* a bit for each owner */

bool is_peer(int device, int owner) {
    return enabled[device] >> owner & 1;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    LOCKED;
    TRY(check_device(device));
    TRY(check_device(peer));
    *can = device != peer;
    return CUDA_SUCCESS;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return report(cuDeviceCanAccessPeer(can, device, peer));
}

static int set_access(int peer, bool enable) {
    TRY(enter());
    TRY(check_device(peer));
    if (peer == current_device)
        return cudaErrorInvalidDevice;
    if (is_peer(current_device, peer) == enable)
        return enable ? cudaErrorPeerAccessAlreadyEnabled : cudaErrorPeerAccessNotEnabled;
    enabled[current_device] ^= 1ULL << peer;
    return 0;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    LOCKED;
    return report(flags ? cudaErrorInvalidValue : set_access(peer, true));
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
    LOCKED;
    return report(set_access(peer, false));
}
