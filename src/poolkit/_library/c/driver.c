/* What a warm call asks of the CUDA driver, which is loaded on first use if it is there. */
#include "library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>

enum { STUB_LIBRARY = 34, NO_DEVICE = 100, NOT_FOUND = 500, MAX_GPUS = 256 };

#define EACH_FUNCTION(X)                                              \
    X(cuInit, (unsigned))                                             \
    X(cuGetErrorName, (int, const char **))                           \
    X(cuCtxGetCurrent, (void **))                                     \
    X(cuCtxGetDevice, (int *))                                        \
    X(cuDevicePrimaryCtxRetain, (void **, int))                       \
    X(cuCtxPushCurrent_v2, (void *))                                  \
    X(cuCtxPopCurrent_v2, (void **))                                  \
    X(cuMemAllocFromPoolAsync, (int64_t *, size_t, int64_t, int64_t)) \
    X(cuMemFreeAsync, (int64_t, int64_t))

static struct {
#define DECLARE(name, parameters) int(*name) parameters;
    EACH_FUNCTION(DECLARE)
} cuda;

static pthread_once_t opened = PTHREAD_ONCE_INIT;
static int start_code = NO_DEVICE;
static void *_Atomic primary_contexts[MAX_GPUS];

static void open_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return;
    start_code = NOT_FOUND;
#define RESOLVE(name, parameters) \
    if (!(cuda.name = dlsym(library, #name))) return;
    EACH_FUNCTION(RESOLVE)
    start_code = cuda.cuInit(0);
}

const char *driver_error(int code) {
    const char *name = NULL;
    if (cuda.cuGetErrorName) cuda.cuGetErrorName(code, &name);
    return name ? name : "an unknown error";
}

static cudnnStatus_t started(int code) {
    if (!code) return OK;
    return fail(CUDNN_STATUS_NOT_INITIALIZED, "the CUDA driver did not start: %s",
                driver_error(code));
}

/* A thread without a context is on the first GPU, as in the CUDA runtime. */
cudnnStatus_t current_gpu(int *gpu) {
    pthread_once(&opened, open_driver);
    if (start_code == NO_DEVICE || start_code == STUB_LIBRARY) {
        *gpu = CPU;
        return OK;
    }
    TRY(started(start_code));
    void *context = NULL;
    *gpu = 0;
    TRY(started(cuda.cuCtxGetCurrent(&context)));
    if (context) TRY(started(cuda.cuCtxGetDevice(gpu)));
    if (*gpu >= MAX_GPUS) return fail(NOT_SUPPORTED, "GPU %d is past the first %d", *gpu, MAX_GPUS);
    if (!primary_contexts[*gpu]) {
        void *primary;
        TRY(started(cuda.cuDevicePrimaryCtxRetain(&primary, *gpu)));
        primary_contexts[*gpu] = primary;
    }
    if (context && context != primary_contexts[*gpu])
        return fail(NOT_SUPPORTED, "the current context must be the primary one of GPU %d", *gpu);
    return OK;
}

/* Whether it had to make the GPU's context current. The default stream belongs to that. */
static bool enter(int gpu) {
    void *context = NULL;
    cuda.cuCtxGetCurrent(&context);
    return context != primary_contexts[gpu] && !cuda.cuCtxPushCurrent_v2(primary_contexts[gpu]);
}

static void leave(bool entered) {
    void *context;
    if (entered) cuda.cuCtxPopCurrent_v2(&context);
}

cudnnStatus_t allocate_on_gpu(int gpu, const Details *details, int64_t stream, int64_t *address) {
    bool entered = enter(gpu);
    int code = cuda.cuMemAllocFromPoolAsync(address, details->scratch_bytes, details->pool, stream);
    leave(entered);
    if (!code) return OK;
    return fail(CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED,
                "no %lld bytes of scratch: %s", (long long)details->scratch_bytes,
                driver_error(code));
}

void free_on_gpu(int gpu, int64_t address, int64_t stream) {
    bool entered = enter(gpu);
    cuda.cuMemFreeAsync(address, stream);
    leave(entered);
}
