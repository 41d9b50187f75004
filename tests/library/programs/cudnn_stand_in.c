/* Stands in for NVIDIA's library. Its descriptors are plain structures; its calls write 42. */
#include <cudnn.h>
#include <stdlib.h>

#include "cudnn_stand_in.h"

size_t cudnnGetVersion(void) { return getenv("OLD_CUDNN") ? 8900 : 91900; }

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
    *stream = NULL;
    return 0;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t desc, int requested,
                                         cudnnDataType_t *type, int *rank, int dims[],
                                         int strides[]) {
    *type = desc->type, *rank = 4;
    for (int at = 0; at < 4; at++) dims[at] = desc->dims[at], strides[at] = desc->strides[at];
    return 0;
}

cudnnStatus_t cudnnGetPoolingNdDescriptor(cudnnPoolingDescriptor_t desc, int requested,
                                          cudnnPoolingMode_t *mode, cudnnNanPropagation_t *nan,
                                          int *axes, int window[], int padding[], int stride[]) {
    *mode = desc->mode, *nan = 1, *axes = 2;
    for (int at = 0; at < 2; at++) window[at] = stride[at] = 2, padding[at] = desc->padding;
    return 0;
}

cudnnStatus_t cudnnGetActivationDescriptor(cudnnActivationDescriptor_t desc,
                                           cudnnActivationMode_t *mode, cudnnNanPropagation_t *nan,
                                           double *coef) {
    *mode = desc->mode, *nan = 1, *coef = desc->coef;
    return 0;
}

cudnnStatus_t cudnnGetActivationDescriptorSwishBeta(cudnnActivationDescriptor_t desc,
                                                    double *beta) {
    *beta = desc->swish_beta;
    return 0;
}

typedef cudnnTensorDescriptor_t T;

#define CALLS(Kind)                                                                               \
    cudnnStatus_t cudnn##Kind##Forward(cudnnHandle_t handle, cudnn##Kind##Descriptor_t desc,      \
                                       const void *alpha, T xDesc, const void *x,                 \
                                       const void *beta, T yDesc, void *y) {                      \
        *(float *)y = 42;                                                                         \
        return handle && desc && alpha && xDesc ? 0 : 2002;                                       \
    }                                                                                             \
    cudnnStatus_t cudnn##Kind##Backward(cudnnHandle_t handle, cudnn##Kind##Descriptor_t desc,     \
                                        const void *alpha, T yDesc, const void *y, T dyDesc,      \
                                        const void *dy, T xDesc, const void *x, const void *beta, \
                                        T dxDesc, void *dx) {                                     \
        *(float *)dx = 42;                                                                        \
        return 0;                                                                                 \
    }

CALLS(Pooling)
CALLS(Activation)
