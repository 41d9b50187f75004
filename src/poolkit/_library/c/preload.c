/* libpoolkit_preload: takes four calls from a program that is linked to NVIDIA's cuDNN.
 *
 * Handles and descriptors stay cuDNN's, and are read through its getters. Nothing runs before the
 * first of these calls. */
#include "library.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#define EACH_FUNCTION(X)                                               \
    X(cudnnPoolingForward)                                             \
    X(cudnnPoolingBackward)                                            \
    X(cudnnActivationForward)                                          \
    X(cudnnActivationBackward)                                         \
    X(cudnnGetVersion) X(cudnnGetStream) X(cudnnGetTensorNdDescriptor) \
        X(cudnnGetPoolingNdDescriptor) X(cudnnGetActivationDescriptor) \
            X(cudnnGetActivationDescriptorSwishBeta)

static struct {
#define DECLARE(name) __typeof__(name) *name;
    EACH_FUNCTION(DECLARE)
} real;

static pthread_once_t opened = PTHREAD_ONCE_INIT;
static bool is_cudnn_9;

/* RTLD_NEXT does not see a cuDNN that only a plug-in is linked to. */
static void *real_function(const char *name) {
    static const char *const libraries[] = {"libcudnn.so.9", "libcudnn_ops.so.9", "libcudnn.so.8"};
    void *function = dlsym(RTLD_NEXT, name);
    for (size_t at = 0; !function && at < sizeof libraries / sizeof *libraries; at++) {
        void *library = dlopen(libraries[at], RTLD_LAZY | RTLD_NOLOAD);
        if (library) function = dlsym(library, name);
    }
    return function;
}

static void open_cudnn(void) {
    bool has_all = true;
#define RESOLVE(name) has_all &= (real.name = real_function(#name)) != NULL;
    EACH_FUNCTION(RESOLVE)
    is_cudnn_9 = has_all && real.cudnnGetVersion() / 10000 == CUDNN_MAJOR;
}

static cudnnStatus_t unreadable(const char *what) {
    return fail(BAD_PARAM, "cuDNN's getters give no valid %s", what);
}

static cudnnStatus_t read_tensor(cudnnTensorDescriptor_t desc, Tensor *tensor) {
    cudnnDataType_t type;
    int rank, dims[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
    if (!desc ||
        real.cudnnGetTensorNdDescriptor(desc, CUDNN_DIM_MAX, &type, &rank, dims, strides) ||
        rank < 1 || rank > CUDNN_DIM_MAX)
        return unreadable("tensor");
    /* An integer tensor may be in a vector format, which the getter does not tell. */
    if (type != CUDNN_DATA_FLOAT && type != CUDNN_DATA_HALF && type != CUDNN_DATA_BFLOAT16 &&
        type != CUDNN_DATA_DOUBLE)
        return fail(NOT_SUPPORTED, "a tensor has data type %d, but the preload takes floats", type);
    tensor->type = type;
    tensor->rank = rank;
    for (int dim = 0; dim < rank; dim++) {
        if (dim > 0 && (int64_t)dims[dim] * strides[dim] > INT_MAX)
            return fail(NOT_SUPPORTED, "a tensor's strides may be too large for cuDNN's getter");
        tensor->dims[dim] = dims[dim];
        tensor->strides[dim] = strides[dim];
    }
    return measure(tensor) ? OK : unreadable("tensor");
}

static cudnnStatus_t read_pooling(void *desc, Key *key) {
    cudnnPoolingMode_t mode;
    cudnnNanPropagation_t nan;
    int axes, window[CUDNN_DIM_MAX], padding[CUDNN_DIM_MAX], stride[CUDNN_DIM_MAX];
    if (real.cudnnGetPoolingNdDescriptor(desc, MAX_AXES, &mode, &nan, &axes, window, padding,
                                         stride) ||
        axes < 1 || axes > MAX_AXES)
        return unreadable("pooling");
    key->pooling = (Pooling){.mode = mode, .nan = nan, .axes = axes};
    for (int axis = 0; axis < axes; axis++) {
        key->pooling.window[axis] = window[axis];
        key->pooling.padding[axis] = padding[axis];
        key->pooling.stride[axis] = stride[axis];
    }
    return OK;
}

static cudnnStatus_t read_activation(void *desc, Key *key) {
    cudnnActivationMode_t mode;
    cudnnNanPropagation_t nan;
    double coef, swish_beta = 1;
    if (real.cudnnGetActivationDescriptor(desc, &mode, &nan, &coef) ||
        (mode == CUDNN_ACTIVATION_SWISH &&
         real.cudnnGetActivationDescriptorSwishBeta(desc, &swish_beta)))
        return unreadable("activation");
    /* Other modes' coefficients may be anything, and must not each get a plan. */
    if (mode != CUDNN_ACTIVATION_CLIPPED_RELU && mode != CUDNN_ACTIVATION_ELU) coef = 0;
    key->activation = (Activation){mode, nan, coef, swish_beta};
    return OK;
}

typedef cudnnStatus_t Reader(void *desc, Key *key);

static cudnnStatus_t try_call(cudnnHandle_t handle, void *desc, Reader *read,
                              const Arguments *given) {
    Call call;
    cudaStream_t stream;
    pthread_once(&opened, open_cudnn);
    if (!is_cudnn_9)
        return fail(NOT_SUPPORTED, "the program's cuDNN is not version %d", CUDNN_MAJOR);
    if (!handle || !desc || real.cudnnGetStream(handle, &stream))
        return unreadable("handle or descriptor");
    clear_call(&call);
    call.key.front = FRONT_PRELOAD;
    call.key.count = given->count;
    call.stream = (int64_t)stream;
    TRY(read(desc, &call.key));
    for (int number = 0; number < given->count; number++) {
        Operand *operand = &call.key.operands[number];
        if (number > 0 && given->descriptors[number] == given->descriptors[number - 1])
            operand->tensor = operand[-1].tensor;
        else
            TRY(read_tensor(given->descriptors[number], &operand->tensor));
    }
    TRY(current_gpu(&call.key.gpu));
    return run(&call, given->alpha, given->beta, given->data);
}

/* Whether cuDNN must have the call. Only a failed launch may have written anything. */
static bool is_declined(cudnnStatus_t status) {
    static atomic_bool has_told;
    if (status == OK) return false;
    if (status == CUDNN_STATUS_EXECUTION_FAILED) {
        fprintf(stderr, "poolkit: %s\n", reason());
        return false;
    }
    if (!has_told && !atomic_exchange(&has_told, true))
        fprintf(stderr, "poolkit: cuDNN gets this call, and any more that poolkit declines: %s\n",
                reason());
    return true;
}

#define TAKE(name, read, given, ...)                            \
    cudnnStatus_t status = try_call(handle, desc, read, given); \
    return is_declined(status) && real.name ? real.name(handle, desc, __VA_ARGS__) : status

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle, cudnnPoolingDescriptor_t desc,
                                  FORWARD_PARAMETERS) {
    TAKE(cudnnPoolingForward, read_pooling, FORWARD, alpha, xDesc, x, beta, yDesc, y);
}

cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t handle, cudnnPoolingDescriptor_t desc,
                                   BACKWARD_PARAMETERS) {
    TAKE(cudnnPoolingBackward, read_pooling, BACKWARD, alpha, yDesc, y, dyDesc, dy, xDesc, x, beta,
         dxDesc, dx);
}

cudnnStatus_t cudnnActivationForward(cudnnHandle_t handle, cudnnActivationDescriptor_t desc,
                                     FORWARD_PARAMETERS) {
    TAKE(cudnnActivationForward, read_activation, FORWARD, alpha, xDesc, x, beta, yDesc, y);
}

cudnnStatus_t cudnnActivationBackward(cudnnHandle_t handle, cudnnActivationDescriptor_t desc,
                                      BACKWARD_PARAMETERS) {
    TAKE(cudnnActivationBackward, read_activation, BACKWARD, alpha, yDesc, y, dyDesc, dy, xDesc, x,
         beta, dxDesc, dx);
}
