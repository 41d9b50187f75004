/* Times one pooling layer through the preload and through cuDNN itself, in one process.
 *
 *     timing CALLS MODE WINDOW STRIDE PADDING  X_DIMS...  Y_DIMS...
 *
 * A WINDOW of 0 is global. The program plans each layout and type, prints "ready" and waits for a
 * line, so that many can plan at once and then be timed in turn. For each variant and pass it
 * prints the microseconds of a call on the GPU and on the host, each for cuDNN and then poolkit,
 * and the largest difference of their results. A timing is the best of three runs of up to CALLS
 * calls. */
#include "common.h"

#include <math.h>
#include <string.h>
#include <time.h>

enum { CUDNN, POOLKIT, BLOCK = 1 << 20, RUNS = 3, RUN_MICROSECONDS = 10000 };

static __typeof__(cudnnPoolingForward) *forwards[2];
static __typeof__(cudnnPoolingBackward) *backwards[2];
static cudnnHandle_t handle;
static cudaStream_t stream;
static cudnnPoolingDescriptor_t pool;
static cudnnTensorDescriptor_t xDesc, yDesc;
static void *x, *y, *dy, *dx;
static size_t x_count = 1, y_count = 1, element;
static float staged[2][BLOCK];

static void call(int side, int is_backward) {
    if (is_backward)
        CHECK(backwards[side](handle, pool, &ONE, yDesc, y, yDesc, dy, xDesc, x, &ZERO, xDesc, dx));
    else
        CHECK(forwards[side](handle, pool, &ONE, xDesc, x, &ZERO, yDesc, y));
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* Noise between 0 and 1, of which a block is repeated. */
static void fill(void *array, size_t count) {
    size_t done = least(count, BLOCK);
    for (size_t at = 0; at < done; at++) {
        unsigned short half = 0x2000 + rand() % 0x1c00;
        float single = rand() / (float)RAND_MAX;
        memcpy((char *)staged + at * element, element == 2 ? (void *)&half : &single, element);
    }
    CHECK(cudaMemcpy(array, staged, done * element, cudaMemcpyHostToDevice));
    for (; done < count; done *= 2)
        CHECK(cudaMemcpy((char *)array + done * element, array, least(done, count - done) * element,
                         cudaMemcpyDeviceToDevice));
    CHECK(cudaDeviceSynchronize());
}

/* No result here is negative or infinite. */
static double staged_value(int side, size_t at) {
    unsigned short half;
    if (element == 4) return staged[side][at];
    memcpy(&half, (char *)staged[side] + 2 * at, 2);
    return half >> 10 ? ldexp(1024 + half % 1024, (half >> 10) - 25) : ldexp(half, -24);
}

static void set_variant(int variant, int rank, const int *x_dims, const int *y_dims) {
    int format = variant / 2, type = variant % 2 ? CUDNN_DATA_HALF : CUDNN_DATA_FLOAT;
    element = variant % 2 ? 2 : 4;
    xDesc = tensor(format, type, rank, x_dims);
    yDesc = tensor(format, type, rank, y_dims);
    fill(x, x_count);
    fill(dy, y_count);
}

/* Of the last block of the output, and relative where a value is above 1. */
static double difference(int is_backward) {
    size_t total = is_backward ? x_count : y_count, count = least(total, BLOCK);
    char *tail = (char *)(is_backward ? dx : y) + (total - count) * element;
    double largest = 0;
    for (int side = CUDNN; side <= POOLKIT; side++) {
        CHECK(cudaMemsetAsync(tail, 0x70 + side, count * element, stream));
        call(side, is_backward);
        CHECK(cudaStreamSynchronize(stream));
        CHECK(cudaMemcpy(staged[side], tail, count * element, cudaMemcpyDeviceToHost));
    }
    for (size_t at = 0; at < count; at++) {
        double theirs = staged_value(CUDNN, at), ours = staged_value(POOLKIT, at);
        double apart = fabs(theirs - ours) / fmax(theirs, 1);
        largest = isnan(apart) ? INFINITY : fmax(largest, apart);
    }
    return largest;
}

static void run(int side, int is_backward, int calls, double *gpu, double *host) {
    cudaEvent_t start, end;
    float milliseconds;
    CHECK(cudaEventCreate(&start));
    CHECK(cudaEventCreate(&end));
    CHECK(cudaEventRecord(start, stream));
    double began = now();
    for (int at = 0; at < calls; at++) call(side, is_backward);
    *host = fmin(*host, (now() - began) / calls);
    CHECK(cudaEventRecord(end, stream));
    CHECK(cudaEventSynchronize(end));
    CHECK(cudaEventElapsedTime(&milliseconds, start, end));
    *gpu = fmin(*gpu, 1e3 * milliseconds / calls);
}

static void report(int variant, int is_backward, int most_calls) {
    double gpu[] = {INFINITY, INFINITY}, host[] = {INFINITY, INFINITY};
    double apart = difference(is_backward);
    for (int side = CUDNN; side <= POOLKIT; side++) {
        run(side, is_backward, 1, &gpu[side], &host[side]);
        int calls = least(most_calls, RUN_MICROSECONDS / gpu[side]);
        for (int at = 0; calls && at < RUNS; at++)
            run(side, is_backward, calls, &gpu[side], &host[side]);
    }
    printf("%s %s %s %g %g %g %g %g\n", variant / 2 ? "NHWC" : "NCHW",
           variant % 2 ? "float16" : "float32", is_backward ? "backward" : "forward", gpu[CUDNN],
           gpu[POOLKIT], host[CUDNN], host[POOLKIT], apart);
    fflush(stdout);
}

int main(int count, char **words) {
    int rank = (count - 6) / 2, x_dims[5], y_dims[5], window[3], stride[3], padding[3];
    for (int dim = 0; dim < rank; dim++) {
        x_count *= x_dims[dim] = atoi(words[6 + dim]);
        y_count *= y_dims[dim] = atoi(words[6 + rank + dim]);
    }
    for (int axis = 0; axis < rank - 2; axis++) {
        int is_pooled = x_dims[2 + axis] > 1; /* cuDNN takes a signal as an image of height 1 */
        window[axis] = is_pooled && atoi(words[3]) ? atoi(words[3]) : x_dims[2 + axis];
        stride[axis] = is_pooled ? atoi(words[4]) : 1;
        padding[axis] = is_pooled ? atoi(words[5]) : 0;
    }
    void *library = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD);
    forwards[CUDNN] = dlsym(library, "cudnnPoolingForward");
    backwards[CUDNN] = dlsym(library, "cudnnPoolingBackward");
    forwards[POOLKIT] = cudnnPoolingForward;
    backwards[POOLKIT] = cudnnPoolingBackward;
    check(forwards[CUDNN] == forwards[POOLKIT], "the search for the preload");

    CHECK(cudaMalloc(&x, 4 * x_count));
    CHECK(cudaMalloc(&dx, 4 * x_count));
    CHECK(cudaMalloc(&y, 4 * y_count));
    CHECK(cudaMalloc(&dy, 4 * y_count));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudnnCreate(&handle));
    CHECK(cudnnSetStream(handle, stream));
    CHECK(cudnnCreatePoolingDescriptor(&pool));
    CHECK(cudnnSetPoolingNdDescriptor(pool, atoi(words[2]), CUDNN_PROPAGATE_NAN, rank - 2, window,
                                      padding, stride));

    int variants = x_dims[1] > 1 ? 4 : 2;
    for (int variant = 0; variant < variants; variant++) {
        set_variant(variant, rank, x_dims, y_dims);
        call(POOLKIT, 0);
        call(POOLKIT, 1);
        CHECK(cudaStreamSynchronize(stream));
    }
    puts("ready");
    fflush(stdout);
    getchar();
    for (int variant = 0; variant < variants; variant++) {
        set_variant(variant, rank, x_dims, y_dims);
        report(variant, 0, atoi(words[1]));
        report(variant, 1, atoi(words[1]));
    }
    return 0;
}
