/* What the two programs here share. They are compiled against NVIDIA's own header. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

/* Both the CUDA runtime and cuDNN give 0 for success. */
#define CHECK(call) check(call, #call)

static void check(int status, const char *call) {
    char reason[512] = "";
    if (!status) return;
    cudnnGetLastErrorString(reason, sizeof reason);
    fprintf(stderr, "%s gave %d. %s\n", call, status, reason);
    exit(1);
}

static const float ONE = 1, ZERO = 0;

static cudnnTensorDescriptor_t tensor(int format, int type, int rank, const int dims[]) {
    cudnnTensorDescriptor_t desc;
    CHECK(cudnnCreateTensorDescriptor(&desc));
    CHECK(cudnnSetTensorNdDescriptorEx(desc, format, type, rank, dims));
    return desc;
}
