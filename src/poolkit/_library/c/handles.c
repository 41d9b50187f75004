/* Versions, errors, and handles: a device and a stream. */
#include "library.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType type, int *value) {
    static const int parts[] = {CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL};
    NEED(value);
    if ((unsigned)type > PATCH_LEVEL)
        return fail(BAD_PARAM, "type is %d, but must be 0 to 2", type);
    *value = parts[type];
    return OK;
}

const char *cudnnGetErrorString(cudnnStatus_t status) {
#define NAME(constant) \
    if (status == constant) return #constant;
    EACH_STATUS(NAME)
    return "CUDNN_UNKNOWN_STATUS";
}

void cudnnGetLastErrorString(char *message, size_t size) {
    if (!message || !size) return;
    snprintf(message, size, "%s", reason());
    *reason() = 0;
}

static cudnnStatus_t choose_device(int *gpu) {
    const char *device = getenv("POOLKIT_DEVICE");
    if (!device || !*device) return current_gpu(gpu);
    if (!strcasecmp(device, "cpu")) {
        *gpu = CPU;
        return OK;
    }
    if (strcasecmp(device, "cuda"))
        return fail(BAD_PARAM, "POOLKIT_DEVICE is '%s', but must be 'cpu' or 'cuda'", device);
    TRY(current_gpu(gpu));
    if (*gpu != CPU) return OK;
    return fail(CUDNN_STATUS_NOT_INITIALIZED, "POOLKIT_DEVICE is 'cuda', but there is no GPU");
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    Object *object;
    int gpu;
    TRY(choose_device(&gpu));
    TRY(create(HANDLE, handle, &object));
    object->handle.gpu = gpu;
    return OK;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return destroy(HANDLE, handle, "handle"); }

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    Object *object;
    TRY(find(HANDLE, handle, "handle", &object));
    if (object->handle.gpu == CPU && stream)
        return fail(BAD_PARAM, "stream is %p, but a handle on the CPU takes only null",
                    (void *)stream);
    /* 1 and 2 are the driver's names for the legacy and the per-thread default stream. */
    if (2 < (uintptr_t)stream && (uintptr_t)stream < NULL_PAGE)
        return fail(BAD_PARAM, "stream is %p, but must be a CUDA stream", (void *)stream);
    object->handle.stream = (int64_t)stream;
    return OK;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
    Object *object;
    TRY(find(HANDLE, handle, "handle", &object));
    NEED(stream);
    *stream = (cudaStream_t)object->handle.stream;
    return OK;
}
