/* The path of every forward and backward call: a key, the look-up, and the native entry.
 *
 * The rules of a call are Python's. The key holds all that they depend on, even how the tensors
 * overlap, so a call that finds its key has passed them. */
#include "library.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 64 };

void clear_call(Call *call) { memset(call, 0, offsetof(Call, reason)); }

/* 0 for a type that has no kernels. */
int element_bytes(int type) {
    static const int sizes[] = ELEMENT_BYTES;
    return 0 <= type && type < DATA_TYPES ? sizes[type] : 0;
}

/* Sets the tensor's `bytes`, and says whether they are within the limit. */
bool measure(Tensor *tensor) {
    __int128 elements = 1;
    for (int dim = 0; dim < tensor->rank; dim++)
        elements += (__int128)(tensor->dims[dim] - 1) * tensor->strides[dim];
    __int128 bytes = elements * element_bytes(tensor->type);
    tensor->bytes = (int64_t)bytes;
    return bytes < MAX_BYTES;
}

static double scalar(const void *address, int type) {
    return type == CUDNN_DATA_DOUBLE ? *(const double *)address : *(const float *)address;
}

static cudnnStatus_t place_operands(Call *call, const void *const data[]) {
    Key *key = &call->key;
    int last = key->count - 1;
    int64_t output = (int64_t)data[last], output_bytes = key->operands[last].tensor.bytes;
    int64_t bits = key->gpu == CPU ? 1 : GPU_ALIGN;
    for (int number = 0; number <= last; number++) {
        Operand *operand = &key->operands[number];
        int64_t address = call->addresses[number] = (int64_t)data[number];
        if (address < 0)
            return fail(BAD_PARAM, "a tensor is at %p, where none can be", data[number]);
        int64_t distance = (uint64_t)address - output;
        bits |= address;
        if (address < NULL_PAGE) {
            operand->place = address ? PLACE_NULL_PAGE : PLACE_NULL;
        } else if (-operand->tensor.bytes < distance && distance < output_bytes) {
            operand->place = PLACE_NEAR_OUTPUT;
            operand->distance = distance;
        }
    }
    key->align = bits & -bits;
    return OK;
}

static cudnnStatus_t allocate(const Call *call, const Details *details, int64_t *address) {
    if (call->key.gpu != CPU) return allocate_on_gpu(call->key.gpu, details, call->stream, address);
    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, details->scratch_bytes))
        return fail(CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED, "no %lld bytes of scratch",
                    (long long)details->scratch_bytes);
    *address = (int64_t)memory;
    return OK;
}

static cudnnStatus_t launch(const Call *call, const Details *details, const Natives *native) {
    if (!details->table) return fail(NOT_SUPPORTED, "such a call was declined before");
    int gpu = call->key.gpu;
    int64_t frame[FRAME_ARRAYS + MAX_TENSORS] = {0}, scratch = 0;
    if (details->scratch_bytes) TRY(allocate(call, details, &scratch));
    memcpy(&frame[FRAME_ALPHA], &call->alpha, sizeof(double));
    memcpy(&frame[FRAME_BETA], &call->beta, sizeof(double));
    frame[FRAME_SCRATCH] = scratch;
    for (int number = 0; number < details->count; number++)
        frame[FRAME_ARRAYS + number] = call->addresses[details->operands[number]];
    int (*enter)(int64_t, int64_t *, int64_t) = (void *)native->run;
    int code = enter(details->table, frame, gpu == CPU ? 0 : call->stream);
    if (gpu == CPU)
        free((void *)scratch);
    else if (scratch)
        free_on_gpu(gpu, scratch, call->stream);
    if (!code) return OK;
    return fail(CUDNN_STATUS_EXECUTION_FAILED, "cuLaunchKernel failed with %s", driver_error(code));
}

cudnnStatus_t run(Call *call, const void *alpha, const void *beta, const void *const data[]) {
    Key *key = &call->key;
    int type = key->operands[key->count - 1].tensor.type;
    if ((uintptr_t)alpha < NULL_PAGE || (uintptr_t)beta < NULL_PAGE)
        return fail(BAD_PARAM, "alpha is %p and beta %p, but neither may be null", alpha, beta);
    call->alpha = scalar(alpha, type);
    call->beta = scalar(beta, type);
    key->alpha_is_one = call->alpha == 1;
    key->beta_is_zero = call->beta == 0;
    TRY(place_operands(call, data));
    call->key_words = (offsetof(Key, operands) + key->count * sizeof(Operand)) / sizeof(int64_t);

    /* A key that was just published is missing only while other calls use every slot of its set. */
    for (;;) {
        const Natives *native = natives();
        void *slot = native ? ((void *(*)(Key *, int64_t))native->pin)(key, call->key_words) : NULL;
        if (slot) {
            cudnnStatus_t status =
                launch(call, ((Details * (*)(void *)) native->details)(slot), native);
            ((void (*)(void *))native->unpin)(slot);
            return status;
        }
        TRY(ask_python(call));
    }
}
