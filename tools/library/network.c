/* A convolution, a ReLU and a pool, and the last two's gradients: directly, and then from a CUDA
 * graph on another input. It prints a line of every result, and whether a Python was loaded.
 *
 * With NO_CONVOLUTION it starts at the ReLU, and can be linked to libpoolkit_cudnn. */
#include "common.h"

enum { N = 2, C = 4, SIDE = 20, COUNT = N * C * SIDE * SIDE, WEIGHTS = C * C * 9 };
enum { IMAGE, FILTER, CONVOLVED, RECTIFIED, POOLED, D_RECTIFIED, D_CONVOLVED, ARRAYS };

static float *arrays[ARRAYS];
static cudnnHandle_t handle;
static cudaStream_t stream;
static cudnnTensorDescriptor_t big, small;
static cudnnActivationDescriptor_t relu;

/* Small integers, so that a convolution is exact however it is summed. */
static void fill(int array, int count) {
    static float values[COUNT];
    for (int at = 0; at < count; at++) values[at] = rand() % 15 - 7;
    CHECK(cudaMemcpy(arrays[array], values, count * sizeof(float), cudaMemcpyHostToDevice));
    CHECK(cudaDeviceSynchronize());
}

#ifdef NO_CONVOLUTION
static void convolve(void) { fill(CONVOLVED, COUNT); }
#else
static void convolve(void) {
    cudnnFilterDescriptor_t filter;
    cudnnConvolutionDescriptor_t convolution;
    fill(IMAGE, COUNT);
    fill(FILTER, WEIGHTS);
    CHECK(cudnnCreateFilterDescriptor(&filter));
    CHECK(cudnnSetFilter4dDescriptor(filter, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, C, C, 3, 3));
    CHECK(cudnnCreateConvolutionDescriptor(&convolution));
    CHECK(cudnnSetConvolution2dDescriptor(convolution, 1, 1, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION,
                                          CUDNN_DATA_FLOAT));
    CHECK(cudnnConvolutionForward(handle, &ONE, big, arrays[IMAGE], filter, arrays[FILTER],
                                  convolution, CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, NULL, 0,
                                  &ZERO, big, arrays[CONVOLVED]));
}
#endif

static void train(cudnnPoolingDescriptor_t pool) {
    float *x = arrays[CONVOLVED], *h = arrays[RECTIFIED], *y = arrays[POOLED];
    float *dh = arrays[D_RECTIFIED], *dx = arrays[D_CONVOLVED];
    CHECK(cudnnActivationForward(handle, relu, &ONE, big, x, &ZERO, big, h));
    CHECK(cudnnPoolingForward(handle, pool, &ONE, big, h, &ZERO, small, y));
    CHECK(cudnnPoolingBackward(handle, pool, &ONE, small, y, small, y, big, h, &ZERO, big, dh));
    CHECK(cudnnActivationBackward(handle, relu, &ONE, big, h, big, dh, big, x, &ZERO, big, dx));
}

static void print_results(void) {
    static float values[COUNT];
    CHECK(cudaStreamSynchronize(stream));
    for (int array = CONVOLVED; array < ARRAYS; array++) {
        int count = array == POOLED ? COUNT / 4 : COUNT;
        CHECK(cudaMemcpy(values, arrays[array], count * sizeof(float), cudaMemcpyDeviceToHost));
        for (int at = 0; at < count; at++) printf("%.9g ", values[at]);
    }
}

int main(void) {
    cudnnPoolingDescriptor_t pool;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    for (int array = 0; array < ARRAYS; array++)
        CHECK(cudaMalloc((void **)&arrays[array], COUNT * sizeof(float)));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudnnCreate(&handle));
    CHECK(cudnnSetStream(handle, stream));
    big = tensor(CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 4, (int[]){N, C, SIDE, SIDE});
    small = tensor(CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 4, (int[]){N, C, SIDE / 2, SIDE / 2});
    CHECK(cudnnCreateActivationDescriptor(&relu));
    CHECK(cudnnSetActivationDescriptor(relu, CUDNN_ACTIVATION_RELU, CUDNN_PROPAGATE_NAN, 0));
    CHECK(cudnnCreatePoolingDescriptor(&pool));

    for (int mode = CUDNN_POOLING_MAX; mode <= CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING;
         mode++) {
        CHECK(cudnnSetPooling2dDescriptor(pool, mode, CUDNN_PROPAGATE_NAN, 3, 3, 1, 1, 2, 2));
        convolve();
        train(pool);
        print_results();

        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        train(pool);
        CHECK(cudaStreamEndCapture(stream, &graph));
        CHECK(cudaGraphInstantiateWithFlags(&replay, graph, 0));
        convolve();
        CHECK(cudaGraphLaunch(replay, stream));
        print_results();
    }
    printf("\n%d\n", dlsym(RTLD_DEFAULT, "Py_IsInitialized") != NULL);
    return 0;
}
