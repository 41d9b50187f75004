/* Is linked to the stand-in cuDNN, and prints each call's status and the first element it wrote. */
#define _GNU_SOURCE
#include <cudnn.h>
#include <stdio.h>

#include "cudnn_stand_in.h"

#define SHOW(call) (out[0] = -1, status = cudnn##call, printf("%d:%g ", status, out[0]))

int use_cudnn(void) {
    float x[4] = {8, 1, 2, 5}, dy[4] = {3, 3, 3, 3}, out[4], one = 1, zero = 0;
    struct cudnnTensorStruct big = {0, {1, 1, 2, 2}, {4, 4, 2, 1}},
                             small = {0, {1, 1, 1, 1}, {1, 1, 1, 1}}, integers = big;
    struct cudnnPoolingStruct max = {0, 0}, mean = {1, 0}, cropping = {0, -1};
    struct cudnnActivationStruct relu6 = {3, 6}, swish = {6, 0, 0}, identity = {5};
    cudnnHandle_t handle = (void *)x;
    int status;
    integers.type = CUDNN_DATA_INT8;
    for (int round = 0; round < 2; round++) {
        SHOW(PoolingForward(handle, &max, &one, &big, x, &zero, &small, out));
        SHOW(PoolingBackward(handle, &max, &one, &small, x, &small, dy, &big, x, &zero, &big, out));
        SHOW(PoolingBackward(handle, &mean, &one, 0, 0, &small, dy, 0, 0, &zero, &big, out));
        SHOW(ActivationForward(handle, &relu6, &one, &big, x, &zero, &big, out));
        SHOW(
            ActivationBackward(handle, &swish, &one, &big, x, &big, dy, &big, x, &zero, &big, out));

        SHOW(PoolingForward(handle, &cropping, &one, &big, x, &zero, &small, out));
        SHOW(PoolingBackward(handle, &cropping, &one, &small, x, &small, dy, &big, x, &zero, &big,
                             out));
        SHOW(ActivationForward(handle, &relu6, &one, &integers, x, &zero, &integers, out));
        SHOW(ActivationBackward(handle, &identity, &one, &big, x, &big, dy, &big, x, &zero, &big,
                                out));

        SHOW(PoolingForward(0, &max, &one, &big, x, &zero, &small, out));
        SHOW(PoolingForward(handle, 0, &one, &big, x, &zero, &small, out));
        SHOW(PoolingForward(handle, &max, 0, &big, x, &zero, &small, out));
        SHOW(PoolingForward(handle, &max, &one, 0, x, &zero, &small, out));
    }
    return fflush(stdout);
}

int main(void) { return use_cudnn(); }
