/* What the files of both libraries share. The builder writes cudnn.h and records.h. */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>

#include "cudnn.h"
#include "records.h"

#define OK CUDNN_STATUS_SUCCESS
#define BAD_PARAM CUDNN_STATUS_BAD_PARAM
#define NOT_SUPPORTED CUDNN_STATUS_NOT_SUPPORTED

/* Leaves the function if a step fails. */
#define TRY(step)                          \
    do {                                   \
        cudnnStatus_t status_ = (step);    \
        if (status_ != OK) return status_; \
    } while (0)

/* Leaves the function if an argument is a null pointer. */
#define NEED(pointer) TRY((pointer) ? OK : fail(BAD_PARAM, "%s is null, but must not be", #pointer))

/* Exports `name` as another spelling of `target`. */
#define SPELLING(name, target) extern __typeof__(name) name __attribute__((alias(#target)))

/* reason.c: why this thread's last call failed. */
char *reason(void);
cudnnStatus_t fail(cudnnStatus_t status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* python.c: `natives` is null until the first `ask_python`, and after a host's Python has ended. */
const Natives *natives(void);
cudnnStatus_t ask_python(Call *call);

/* driver.c: a `gpu` is an ordinal, or CPU. */
cudnnStatus_t current_gpu(int *gpu);
cudnnStatus_t allocate_on_gpu(int gpu, const Details *details, int64_t stream, int64_t *address);
void free_on_gpu(int gpu, int64_t address, int64_t stream);
const char *driver_error(int code);

/* run.c. A call starts as zeros, and is given its descriptors, front, GPU and stream. */
void clear_call(Call *call);
int element_bytes(int type);
bool measure(Tensor *tensor);
cudnnStatus_t run(Call *call, const void *alpha, const void *beta, const void *const data[]);

/* objects.c: the handles and descriptors of libpoolkit_cudnn. */
typedef enum { FREE, HANDLE, TENSOR, FILTER, POOLING, ACTIVATION } Kind;

typedef struct {
    int gpu;
    int64_t stream;
} Handle;

typedef struct {
    int type, format, rank, dims[CUDNN_DIM_MAX];
} Filter;

typedef struct {
    uintptr_t value; /* what the caller holds, which is not an address */
    uintptr_t next_free;
    Kind kind;
    bool is_set;
    union {
        Handle handle;
        Tensor tensor;
        Filter filter;
        Pooling pooling;
        Activation activation;
    };
} Object;

cudnnStatus_t create(Kind kind, void *destination, Object **object);
cudnnStatus_t destroy(Kind kind, const void *value, const char *name);
cudnnStatus_t find(Kind kind, const void *value, const char *name, Object **object);
cudnnStatus_t find_set(Kind kind, const void *value, const char *name, Object **object);

/* The parameters that follow a call's handle and descriptor, and the same as `Arguments`. */
typedef struct {
    const void *alpha, *beta;
    int count;
    cudnnTensorDescriptor_t descriptors[MAX_TENSORS];
    const void *data[MAX_TENSORS];
} Arguments;

#define FORWARD_PARAMETERS                                                             \
    const void *alpha, cudnnTensorDescriptor_t xDesc, const void *x, const void *beta, \
        cudnnTensorDescriptor_t yDesc, void *y
#define FORWARD (&(Arguments){alpha, beta, 2, {xDesc, yDesc}, {x, y}})

#define BACKWARD_PARAMETERS                                                            \
    const void *alpha, cudnnTensorDescriptor_t yDesc, const void *y,                   \
        cudnnTensorDescriptor_t dyDesc, const void *dy, cudnnTensorDescriptor_t xDesc, \
        const void *x, const void *beta, cudnnTensorDescriptor_t dxDesc, void *dx
/* An average needs neither y nor x. If one is null, so may its descriptor be. */
#define BACKWARD                                                                              \
    (&(Arguments){alpha,                                                                      \
                  beta,                                                                       \
                  4,                                                                          \
                  {y || yDesc ? yDesc : dyDesc, dyDesc, x || xDesc ? xDesc : dxDesc, dxDesc}, \
                  {y, dy, x, dx}})
