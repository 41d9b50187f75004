/* A max pool, forward and backward, through cuDNN's C interface. Its arrays are in host memory.
 *
 *     python -m poolkit build-library DIR
 *     export PKG_CONFIG_PATH=DIR/lib/pkgconfig POOLKIT_DEVICE=cpu
 *     cc pool.c $(pkg-config --cflags --libs poolkit_cudnn) && ./a.out
 */
#include <cudnn.h>
#include <stdio.h>
#include <stdlib.h>

static void check(cudnnStatus_t status) {
    char reason[256];
    if (status == CUDNN_STATUS_SUCCESS) return;
    cudnnGetLastErrorString(reason, sizeof reason);
    fprintf(stderr, "%s: %s\n", cudnnGetErrorString(status), reason);
    exit(1);
}

static void show(const char *name, const float *values, int count) {
    printf("%s =", name);
    for (int at = 0; at < count; at++) printf(" %g", values[at]);
    printf("\n");
}

int main(void) {
    float x[8] = {1, 5, 2, 0, 3, 4, 8, 6}, dx[8], y[2], dy[2] = {10, 20}, one = 1, zero = 0;
    cudnnHandle_t handle;
    cudnnPoolingDescriptor_t pool;
    cudnnTensorDescriptor_t xDesc, yDesc;
    int n, c, h, w;

    check(cudnnCreate(&handle));
    check(cudnnCreatePoolingDescriptor(&pool));
    check(cudnnCreateTensorDescriptor(&xDesc));
    check(cudnnCreateTensorDescriptor(&yDesc));
    check(cudnnSetPooling2dDescriptor(pool, CUDNN_POOLING_MAX, CUDNN_PROPAGATE_NAN, 2, 2, 0, 0, 2,
                                      2));
    check(cudnnSetTensor4dDescriptor(xDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, 1, 2, 4));
    check(cudnnGetPooling2dForwardOutputDim(pool, xDesc, &n, &c, &h, &w));
    check(cudnnSetTensor4dDescriptor(yDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, n, c, h, w));

    check(cudnnPoolingForward(handle, pool, &one, xDesc, x, &zero, yDesc, y));
    check(
        cudnnPoolingBackward(handle, pool, &one, yDesc, y, yDesc, dy, xDesc, x, &zero, xDesc, dx));
    show("y", y, 2);
    show("dx", dx, 8);

    check(cudnnDestroyTensorDescriptor(yDesc));
    check(cudnnDestroyTensorDescriptor(xDesc));
    check(cudnnDestroyPoolingDescriptor(pool));
    check(cudnnDestroy(handle));
    return 0;
}
