// As people write an extension: arguments of odd sizes, launch attributes and device variables.
struct Settings {
    char tag;
    double scale;
    short window[3];
};

__device__ int counter = 100;
__constant__ int step;
#ifdef WITH_POINTER
__device__ int *sim_address = &counter;
#endif

__global__ void sim_traced_apply(char mode, float *values, Settings settings, short width) {
    values[threadIdx.x] *= settings.scale + settings.window[mode] + settings.tag + width;
}

__global__ void sim_count() {
    counter += step;
}

extern "C" int set_step(int value) {
    return cudaMemcpyToSymbol(step, &value, sizeof value);
}

extern "C" int read_counter() {
    int value = -1;
    cudaMemcpyFromSymbol(&value, counter, sizeof value);
    return value;
}

extern "C" int launch(float *values) {
    static Settings settings = {'t', 2.5, {1, 2, 3}};
    static cudaLaunchAttribute attributes[2];
    attributes[0].id = cudaLaunchAttributePriority;
    attributes[0].val.priority = -2;
    attributes[1].id = cudaLaunchAttributeCooperative;
    attributes[1].val.cooperative = 1;
    cudaLaunchConfig_t config = {dim3(3, 2), dim3(4, 1, 2), 60000, nullptr, attributes, 2};
    cudaFuncSetAttribute(sim_traced_apply, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536);
    cudaLaunchKernelEx(&config, sim_traced_apply, char(1), values, settings, short(-7));
    sim_count<<<1, 1>>>();
    return cudaGetLastError();
}
