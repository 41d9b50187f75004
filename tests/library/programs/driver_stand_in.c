/* Stands in for the CUDA driver. Its memory is the host's, and a test sets and reads its state. */
#include <stdint.h>
#include <stdlib.h>

enum { PRIMARY = 100, OUT_OF_MEMORY = 2 };

int64_t context, pushed_over, is_full, allocations, frees, last_pool, last_stream, last_context;

int cuInit(unsigned flags) { return getenv("DRIVER_STATUS") ? atoi(getenv("DRIVER_STATUS")) : 0; }
int cuGetErrorName(int code, const char **name) { return *name = "STAND_IN_ERROR", 0; }
int cuCtxGetCurrent(int64_t *found) { return *found = context, 0; }
int cuCtxGetDevice(int *gpu) { return *gpu = context % PRIMARY, 0; }
int cuDevicePrimaryCtxRetain(int64_t *found, int gpu) { return *found = PRIMARY + gpu, 0; }
int cuCtxPushCurrent_v2(int64_t pushed) { return pushed_over = context, context = pushed, 0; }
int cuCtxPopCurrent_v2(int64_t *popped) { return *popped = context, context = pushed_over, 0; }

int cuMemAllocFromPoolAsync(void **address, size_t size, int64_t pool, int64_t stream) {
    if (is_full) return OUT_OF_MEMORY;
    allocations++, last_pool = pool, last_stream = stream, last_context = context;
    return posix_memalign(address, 256, size);
}

int cuMemFreeAsync(void *address, int64_t stream) {
    frees += stream == last_stream && context == last_context;
    free(address);
    return 0;
}
