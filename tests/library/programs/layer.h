/* A max pool of rows of any even width, for the programs here. */
#define _GNU_SOURCE
#include <assert.h>
#include <cudnn.h>
#include <dlfcn.h>
#include <stdio.h>

enum { WIDEST = 64 };

/* The status of a forward and a backward pass. If they succeed, their results are right. */
static inline int pool_rows(cudnnHandle_t handle, int width) {
    float x[2 * WIDEST], dx[2 * WIDEST], y[WIDEST / 2], one = 1, zero = 0;
    cudnnPoolingDescriptor_t pool;
    cudnnTensorDescriptor_t xDesc, yDesc;
    for (int at = 0; at < 2 * width; at++) x[at] = at;
    assert(!cudnnCreatePoolingDescriptor(&pool));
    assert(!cudnnCreateTensorDescriptor(&xDesc) && !cudnnCreateTensorDescriptor(&yDesc));
    assert(!cudnnSetPooling2dDescriptor(pool, 0, 1, 2, 2, 0, 0, 2, 2));
    assert(!cudnnSetTensor4dDescriptor(xDesc, 0, 0, 1, 1, 2, width));
    assert(!cudnnSetTensor4dDescriptor(yDesc, 0, 0, 1, 1, 1, width / 2));
    int status = cudnnPoolingForward(handle, pool, &one, xDesc, x, &zero, yDesc, y);
    if (!status)
        status = cudnnPoolingBackward(handle, pool, &one, yDesc, y, yDesc, y, xDesc, x, &zero,
                                      xDesc, dx);
    for (int at = 0; !status && at < 2 * width; at++)
        assert(dx[at] == (at >= width && at % 2 ? at : 0));
    assert(!cudnnDestroyTensorDescriptor(xDesc) && !cudnnDestroyTensorDescriptor(yDesc));
    assert(!cudnnDestroyPoolingDescriptor(pool));
    return status;
}

static inline void print_last_error(void) {
    char reason[256];
    cudnnGetLastErrorString(reason, sizeof reason);
    puts(reason);
}
