/* Descriptors' setters and getters, which need no Python. A refused call writes nothing. */
#include "library.h"

#include <limits.h>
#include <string.h>

#define LIFETIME(Name, kind)                                                       \
    cudnnStatus_t cudnnCreate##Name##Descriptor(cudnn##Name##Descriptor_t *desc) { \
        return create_descriptor(kind, desc);                                      \
    }                                                                              \
    cudnnStatus_t cudnnDestroy##Name##Descriptor(cudnn##Name##Descriptor_t desc) { \
        return destroy(kind, desc, "desc");                                        \
    }

static cudnnStatus_t create_descriptor(Kind kind, void *destination) {
    Object *object;
    TRY(create(kind, destination, &object));
    if (kind == ACTIVATION) object->activation.swish_beta = 1;
    return OK;
}

LIFETIME(Tensor, TENSOR)
LIFETIME(Filter, FILTER)
LIFETIME(Pooling, POOLING)
LIFETIME(Activation, ACTIVATION)

/* Arguments */

static cudnnStatus_t check_enum(int value, const char *name, int count) {
    if (0 <= value && value < count) return OK;
    return fail(BAD_PARAM, "%s is %d, but must be 0 to %d", name, value, count - 1);
}

static cudnnStatus_t check_type(int type) {
    TRY(check_enum(type, "dataType", DATA_TYPES));
    if (element_bytes(type)) return OK;
    return fail(NOT_SUPPORTED, "dataType is %d, but vector and FP8 types have no kernels", type);
}

static cudnnStatus_t check_format(int format) {
    TRY(check_enum(format, "format", CUDNN_TENSOR_NCHW_VECT_C + 1));
    if (format != CUDNN_TENSOR_NCHW_VECT_C) return OK;
    return fail(NOT_SUPPORTED, "format is NCHW_VECT_C, but only NCHW and NHWC have kernels");
}

static cudnnStatus_t check_count(int count, int least, int most) {
    if (least <= count && count <= most) return OK;
    cudnnStatus_t status = count < least ? BAD_PARAM : NOT_SUPPORTED;
    return fail(status, "nbDims is %d, but must be %d to %d", count, least, most);
}

static cudnnStatus_t check_rank(int rank, int wanted) {
    if (rank == wanted) return OK;
    return fail(BAD_PARAM, "desc has %d dimensions, but this getter needs %d", rank, wanted);
}

/* Makes the request no longer than what there is. */
static cudnnStatus_t limit(int *requested, int available) {
    if (*requested < 0)
        return fail(BAD_PARAM, "nbDimsRequested is %d, but must not be negative", *requested);
    if (*requested > available) *requested = available;
    return OK;
}

static cudnnStatus_t take(int *target, const int *source, int count, const char *name, int least) {
    if (!source) return fail(BAD_PARAM, "%s is null, but must hold %d integers", name, count);
    for (int at = 0; at < count; at++) {
        if (source[at] < least)
            return fail(BAD_PARAM, "%s[%d] is %d, but must be at least %d", name, at, source[at],
                        least);
        target[at] = source[at];
    }
    return OK;
}

static void give(int *target, const int *source, int count) {
    memcpy(target, source, count * sizeof(int));
}

static cudnnStatus_t give_each(int *const targets[], const int *source, int count) {
    for (int at = 0; at < count; at++)
        if (!targets[at]) return fail(BAD_PARAM, "an integer's address is null, but must not be");
    for (int at = 0; at < count; at++) *targets[at] = source[at];
    return OK;
}

/* Tensors */

static cudnnStatus_t start_tensor(Tensor *tensor, int type, int rank, const int dims[]) {
    *tensor = (Tensor){.type = type, .rank = rank};
    TRY(check_count(rank, 2, CUDNN_DIM_MAX));
    TRY(check_type(type));
    return take(tensor->dims, dims, rank, "dimA", 1);
}

static cudnnStatus_t too_large(void) {
    return fail(NOT_SUPPORTED, "the tensor is too large: the limit is 2**60 bytes");
}

static cudnnStatus_t finish_tensor(Object *object, Tensor *tensor) {
    if (!measure(tensor)) return too_large();
    object->tensor = *tensor;
    object->is_set = true;
    return OK;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t desc, cudnnDataType_t dataType,
                                         int nbDims, const int dimA[], const int strideA[]) {
    Object *object;
    Tensor tensor;
    int strides[CUDNN_DIM_MAX];
    TRY(find(TENSOR, desc, "desc", &object));
    TRY(start_tensor(&tensor, dataType, nbDims, dimA));
    TRY(take(strides, strideA, nbDims, "strideA", 1));
    for (int dim = 0; dim < nbDims; dim++) tensor.strides[dim] = strides[dim];
    return finish_tensor(object, &tensor);
}

cudnnStatus_t cudnnSetTensorNdDescriptorEx(cudnnTensorDescriptor_t desc, cudnnTensorFormat_t format,
                                           cudnnDataType_t dataType, int nbDims, const int dimA[]) {
    Object *object;
    Tensor tensor;
    TRY(find(TENSOR, desc, "desc", &object));
    TRY(check_format(format));
    TRY(start_tensor(&tensor, dataType, nbDims, dimA));
    bool channels_last = format == CUDNN_TENSOR_NHWC;
    int64_t step = channels_last ? dimA[1] : 1;
    tensor.strides[1] = 1;
    for (int dim = nbDims - 1; dim >= 0; dim--) {
        if (dim == 1 && channels_last) continue;
        tensor.strides[dim] = step;
        if (__builtin_mul_overflow(step, dimA[dim], &step)) return too_large();
    }
    return finish_tensor(object, &tensor);
}

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t desc, cudnnTensorFormat_t format,
                                         cudnnDataType_t dataType, int n, int c, int h, int w) {
    return cudnnSetTensorNdDescriptorEx(desc, format, dataType, 4, (int[]){n, c, h, w});
}

cudnnStatus_t cudnnSetTensor4dDescriptorEx(cudnnTensorDescriptor_t desc, cudnnDataType_t dataType,
                                           int n, int c, int h, int w, int nStride, int cStride,
                                           int hStride, int wStride) {
    int strides[] = {nStride, cStride, hStride, wStride};
    return cudnnSetTensorNdDescriptor(desc, dataType, 4, (int[]){n, c, h, w}, strides);
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t desc, int nbDimsRequested,
                                         cudnnDataType_t *dataType, int *nbDims, int dimA[],
                                         int strideA[]) {
    Object *object;
    TRY(find_set(TENSOR, desc, "desc", &object));
    const Tensor *tensor = &object->tensor;
    NEED(dataType);
    NEED(nbDims);
    NEED(dimA);
    NEED(strideA);
    TRY(limit(&nbDimsRequested, tensor->rank));
    for (int dim = 0; dim < nbDimsRequested; dim++)
        if (tensor->strides[dim] > INT_MAX)
            return fail(NOT_SUPPORTED, "stride %d is %lld, which is too large for an int", dim,
                        (long long)tensor->strides[dim]);
    *dataType = tensor->type;
    *nbDims = tensor->rank;
    give(dimA, tensor->dims, nbDimsRequested);
    for (int dim = 0; dim < nbDimsRequested; dim++) strideA[dim] = tensor->strides[dim];
    return OK;
}

cudnnStatus_t cudnnGetTensor4dDescriptor(cudnnTensorDescriptor_t desc, cudnnDataType_t *dataType,
                                         int *n, int *c, int *h, int *w, int *nStride, int *cStride,
                                         int *hStride, int *wStride) {
    cudnnDataType_t type;
    int rank, values[8];
    TRY(cudnnGetTensorNdDescriptor(desc, 4, &type, &rank, values, values + 4));
    TRY(check_rank(rank, 4));
    NEED(dataType);
    TRY(give_each((int *[]){n, c, h, w, nStride, cStride, hStride, wStride}, values, 8));
    *dataType = type;
    return OK;
}

cudnnStatus_t cudnnGetTensorSizeInBytes(cudnnTensorDescriptor_t desc, size_t *size) {
    Object *object;
    TRY(find_set(TENSOR, desc, "desc", &object));
    NEED(size);
    *size = object->tensor.bytes;
    return OK;
}

/* Filters */

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t desc, cudnnDataType_t dataType,
                                         cudnnTensorFormat_t format, int nbDims,
                                         const int filterDimA[]) {
    Object *object;
    Filter filter = {.type = dataType, .format = format, .rank = nbDims};
    TRY(find(FILTER, desc, "desc", &object));
    TRY(check_count(nbDims, 3, CUDNN_DIM_MAX));
    TRY(check_type(dataType));
    TRY(check_format(format));
    TRY(take(filter.dims, filterDimA, nbDims, "filterDimA", 1));
    object->filter = filter;
    object->is_set = true;
    return OK;
}

cudnnStatus_t cudnnSetFilter4dDescriptor(cudnnFilterDescriptor_t desc, cudnnDataType_t dataType,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
    return cudnnSetFilterNdDescriptor(desc, dataType, format, 4, (int[]){k, c, h, w});
}

cudnnStatus_t cudnnGetFilterNdDescriptor(cudnnFilterDescriptor_t desc, int nbDimsRequested,
                                         cudnnDataType_t *dataType, cudnnTensorFormat_t *format,
                                         int *nbDims, int filterDimA[]) {
    Object *object;
    TRY(find_set(FILTER, desc, "desc", &object));
    const Filter *filter = &object->filter;
    NEED(dataType);
    NEED(format);
    NEED(nbDims);
    NEED(filterDimA);
    TRY(limit(&nbDimsRequested, filter->rank));
    *dataType = filter->type;
    *format = filter->format;
    *nbDims = filter->rank;
    give(filterDimA, filter->dims, nbDimsRequested);
    return OK;
}

cudnnStatus_t cudnnGetFilter4dDescriptor(cudnnFilterDescriptor_t desc, cudnnDataType_t *dataType,
                                         cudnnTensorFormat_t *format, int *k, int *c, int *h,
                                         int *w) {
    Object *object;
    TRY(find_set(FILTER, desc, "desc", &object));
    TRY(check_rank(object->filter.rank, 4));
    NEED(dataType);
    NEED(format);
    TRY(give_each((int *[]){k, c, h, w}, object->filter.dims, 4));
    *dataType = object->filter.type;
    *format = object->filter.format;
    return OK;
}

/* Pooling */

cudnnStatus_t cudnnSetPoolingNdDescriptor(cudnnPoolingDescriptor_t desc, cudnnPoolingMode_t mode,
                                          cudnnNanPropagation_t nanOpt, int nbDims,
                                          const int windowDimA[], const int paddingA[],
                                          const int strideA[]) {
    Object *object;
    Pooling pooling = {.mode = mode, .nan = nanOpt, .axes = nbDims};
    TRY(find(POOLING, desc, "desc", &object));
    TRY(check_count(nbDims, 1, MAX_AXES));
    TRY(check_enum(mode, "mode", POOLING_MODES));
    TRY(check_enum(nanOpt, "nanOpt", NAN_OPTIONS));
    TRY(take(pooling.window, windowDimA, nbDims, "windowDimA", 1));
    TRY(take(pooling.padding, paddingA, nbDims, "paddingA", 0));
    TRY(take(pooling.stride, strideA, nbDims, "strideA", 1));
    object->pooling = pooling;
    object->is_set = true;
    return OK;
}

cudnnStatus_t cudnnSetPooling2dDescriptor(cudnnPoolingDescriptor_t desc, cudnnPoolingMode_t mode,
                                          cudnnNanPropagation_t nanOpt, int kh, int kw, int ph,
                                          int pw, int sh, int sw) {
    int window[] = {kh, kw}, padding[] = {ph, pw}, stride[] = {sh, sw};
    return cudnnSetPoolingNdDescriptor(desc, mode, nanOpt, 2, window, padding, stride);
}

cudnnStatus_t cudnnGetPoolingNdDescriptor(cudnnPoolingDescriptor_t desc, int nbDimsRequested,
                                          cudnnPoolingMode_t *mode, cudnnNanPropagation_t *nanOpt,
                                          int *nbDims, int windowDimA[], int paddingA[],
                                          int strideA[]) {
    Object *object;
    TRY(find_set(POOLING, desc, "desc", &object));
    const Pooling *pooling = &object->pooling;
    NEED(mode);
    NEED(nanOpt);
    NEED(nbDims);
    NEED(windowDimA);
    NEED(paddingA);
    NEED(strideA);
    TRY(limit(&nbDimsRequested, pooling->axes));
    *mode = pooling->mode;
    *nanOpt = pooling->nan;
    *nbDims = pooling->axes;
    give(windowDimA, pooling->window, nbDimsRequested);
    give(paddingA, pooling->padding, nbDimsRequested);
    give(strideA, pooling->stride, nbDimsRequested);
    return OK;
}

cudnnStatus_t cudnnGetPooling2dDescriptor(cudnnPoolingDescriptor_t desc, cudnnPoolingMode_t *mode,
                                          cudnnNanPropagation_t *nanOpt, int *kh, int *kw, int *ph,
                                          int *pw, int *sh, int *sw) {
    cudnnPoolingMode_t its_mode;
    cudnnNanPropagation_t its_nan;
    int axes, values[6];
    TRY(cudnnGetPoolingNdDescriptor(desc, 2, &its_mode, &its_nan, &axes, values, values + 2,
                                    values + 4));
    TRY(check_rank(axes, 2));
    NEED(mode);
    NEED(nanOpt);
    TRY(give_each((int *[]){kh, kw, ph, pw, sh, sw}, values, 6));
    *mode = its_mode;
    *nanOpt = its_nan;
    return OK;
}

cudnnStatus_t cudnnGetPoolingNdForwardOutputDim(cudnnPoolingDescriptor_t desc,
                                                cudnnTensorDescriptor_t xDesc, int nbDims,
                                                int dimA[]) {
    Object *operation, *input;
    TRY(find_set(POOLING, desc, "desc", &operation));
    TRY(find_set(TENSOR, xDesc, "xDesc", &input));
    const Pooling *pooling = &operation->pooling;
    const Tensor *x = &input->tensor;
    NEED(dimA);
    if (x->rank != pooling->axes + 2 || nbDims != x->rank)
        return fail(BAD_PARAM,
                    "xDesc has %d dimensions and %d were asked for, but both must be %d: "
                    "N, C and the window's",
                    x->rank, nbDims, pooling->axes + 2);
    int dims[CUDNN_DIM_MAX] = {x->dims[0], x->dims[1]};
    for (int axis = 0; axis < pooling->axes; axis++) {
        long long padded = x->dims[2 + axis] + 2LL * pooling->padding[axis];
        if (padded < pooling->window[axis])
            return fail(BAD_PARAM,
                        "window[%d] is %d, but must fit in the %lld elements of padded x", axis,
                        pooling->window[axis], padded);
        long long size = (padded - pooling->window[axis]) / pooling->stride[axis] + 1;
        if (size > INT_MAX)
            return fail(NOT_SUPPORTED, "%lld windows are too many for an int", size);
        dims[2 + axis] = size;
    }
    give(dimA, dims, nbDims);
    return OK;
}

cudnnStatus_t cudnnGetPooling2dForwardOutputDim(cudnnPoolingDescriptor_t desc,
                                                cudnnTensorDescriptor_t xDesc, int *n, int *c,
                                                int *h, int *w) {
    int dims[4];
    TRY(cudnnGetPoolingNdForwardOutputDim(desc, xDesc, 4, dims));
    return give_each((int *[]){n, c, h, w}, dims, 4);
}

/* Activations */

cudnnStatus_t cudnnSetActivationDescriptor(cudnnActivationDescriptor_t desc,
                                           cudnnActivationMode_t mode, cudnnNanPropagation_t nanOpt,
                                           double coef) {
    Object *object;
    TRY(find(ACTIVATION, desc, "desc", &object));
    TRY(check_enum(mode, "mode", ACTIVATION_MODES));
    TRY(check_enum(nanOpt, "nanOpt", NAN_OPTIONS));
    object->activation = (Activation){mode, nanOpt, coef, object->activation.swish_beta};
    object->is_set = true;
    return OK;
}

cudnnStatus_t cudnnGetActivationDescriptor(cudnnActivationDescriptor_t desc,
                                           cudnnActivationMode_t *mode,
                                           cudnnNanPropagation_t *nanOpt, double *coef) {
    Object *object;
    TRY(find_set(ACTIVATION, desc, "desc", &object));
    NEED(mode);
    NEED(nanOpt);
    NEED(coef);
    *mode = object->activation.mode;
    *nanOpt = object->activation.nan;
    *coef = object->activation.coef;
    return OK;
}

cudnnStatus_t cudnnSetActivationDescriptorSwishBeta(cudnnActivationDescriptor_t desc,
                                                    double swishBeta) {
    Object *object;
    TRY(find(ACTIVATION, desc, "desc", &object));
    object->activation.swish_beta = swishBeta;
    return OK;
}

cudnnStatus_t cudnnGetActivationDescriptorSwishBeta(cudnnActivationDescriptor_t desc,
                                                    double *swishBeta) {
    Object *object;
    TRY(find(ACTIVATION, desc, "desc", &object));
    NEED(swishBeta);
    *swishBeta = object->activation.swish_beta;
    return OK;
}

/* The older spellings */

cudnnStatus_t cudnnSetFilter4dDescriptor_v3(cudnnFilterDescriptor_t desc, cudnnDataType_t dataType,
                                            int k, int c, int h, int w) {
    return cudnnSetFilter4dDescriptor(desc, dataType, CUDNN_TENSOR_NCHW, k, c, h, w);
}

cudnnStatus_t cudnnSetFilterNdDescriptor_v3(cudnnFilterDescriptor_t desc, cudnnDataType_t dataType,
                                            int nbDims, const int filterDimA[]) {
    return cudnnSetFilterNdDescriptor(desc, dataType, CUDNN_TENSOR_NCHW, nbDims, filterDimA);
}

cudnnStatus_t cudnnGetFilterDescriptor(cudnnFilterDescriptor_t desc, cudnnDataType_t *dataType,
                                       int *k, int *c, int *h, int *w) {
    cudnnTensorFormat_t format;
    return cudnnGetFilter4dDescriptor(desc, dataType, &format, k, c, h, w);
}

cudnnStatus_t cudnnSetPooling2dDescriptor_v3(cudnnPoolingDescriptor_t desc, cudnnPoolingMode_t mode,
                                             int kh, int kw, int ph, int pw, int sh, int sw) {
    return cudnnSetPooling2dDescriptor(desc, mode, CUDNN_NOT_PROPAGATE_NAN, kh, kw, ph, pw, sh, sw);
}

cudnnStatus_t cudnnSetPoolingNdDescriptor_v3(cudnnPoolingDescriptor_t desc, cudnnPoolingMode_t mode,
                                             int nbDims, const int windowDimA[],
                                             const int paddingA[], const int strideA[]) {
    cudnnNanPropagation_t nan = CUDNN_NOT_PROPAGATE_NAN;
    return cudnnSetPoolingNdDescriptor(desc, mode, nan, nbDims, windowDimA, paddingA, strideA);
}

SPELLING(cudnnSetFilterDescriptor, cudnnSetFilter4dDescriptor_v3);
SPELLING(cudnnSetFilter4dDescriptor_v4, cudnnSetFilter4dDescriptor);
SPELLING(cudnnSetFilterNdDescriptor_v4, cudnnSetFilterNdDescriptor);
SPELLING(cudnnSetPooling2dDescriptor_v4, cudnnSetPooling2dDescriptor);
SPELLING(cudnnSetPoolingNdDescriptor_v4, cudnnSetPoolingNdDescriptor);
