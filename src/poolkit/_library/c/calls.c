/* The forward and backward calls of libpoolkit_cudnn. */
#include "library.h"

static cudnnStatus_t on_tensors(Call *call, cudnnHandle_t handle, const Arguments *given) {
    static const char *const forward[] = {"xDesc", "yDesc"};
    static const char *const backward[] = {"yDesc", "dyDesc", "xDesc", "dxDesc"};
    const char *const *names = given->count == 2 ? forward : backward;
    Object *object;
    TRY(find(HANDLE, handle, "handle", &object));
    call->key.front = FRONT_LIBRARY;
    call->key.gpu = object->handle.gpu;
    call->key.count = given->count;
    call->stream = object->handle.stream;
    /* Last first, since a gradient's descriptor may stand in for the one before it. */
    for (int number = given->count - 1; number >= 0; number--) {
        TRY(find_set(TENSOR, given->descriptors[number], names[number], &object));
        call->key.operands[number].tensor = object->tensor;
    }
    return run(call, given->alpha, given->beta, given->data);
}

static cudnnStatus_t pool(cudnnHandle_t handle, const void *desc, const Arguments *given) {
    Object *object;
    Call call;
    TRY(find_set(POOLING, desc, "poolingDesc", &object));
    clear_call(&call);
    call.key.pooling = object->pooling;
    return on_tensors(&call, handle, given);
}

static cudnnStatus_t apply(cudnnHandle_t handle, Activation activation, const Arguments *given) {
    Call call;
    clear_call(&call);
    call.key.activation = activation;
    return on_tensors(&call, handle, given);
}

static cudnnStatus_t activate(cudnnHandle_t handle, const void *desc, const Arguments *given) {
    Object *object;
    TRY(find_set(ACTIVATION, desc, "activationDesc", &object));
    return apply(handle, object->activation, given);
}

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle, cudnnPoolingDescriptor_t desc,
                                  FORWARD_PARAMETERS) {
    return pool(handle, desc, FORWARD);
}

cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t handle, cudnnPoolingDescriptor_t desc,
                                   BACKWARD_PARAMETERS) {
    return pool(handle, desc, BACKWARD);
}

cudnnStatus_t cudnnActivationForward(cudnnHandle_t handle, cudnnActivationDescriptor_t desc,
                                     FORWARD_PARAMETERS) {
    return activate(handle, desc, FORWARD);
}

cudnnStatus_t cudnnActivationBackward(cudnnHandle_t handle, cudnnActivationDescriptor_t desc,
                                      BACKWARD_PARAMETERS) {
    return activate(handle, desc, BACKWARD);
}

cudnnStatus_t cudnnActivationForward_v3(cudnnHandle_t handle, cudnnActivationMode_t mode,
                                        FORWARD_PARAMETERS) {
    return apply(handle, (Activation){mode, CUDNN_NOT_PROPAGATE_NAN, 0, 1}, FORWARD);
}

cudnnStatus_t cudnnActivationBackward_v3(cudnnHandle_t handle, cudnnActivationMode_t mode,
                                         BACKWARD_PARAMETERS) {
    return apply(handle, (Activation){mode, CUDNN_NOT_PROPAGATE_NAN, 0, 1}, BACKWARD);
}

SPELLING(cudnnActivationForward_v4, cudnnActivationForward);
SPELLING(cudnnActivationBackward_v4, cudnnActivationBackward);
