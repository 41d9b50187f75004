// A max pool, forward and backward, through cuDNN's C interface. Its arrays are in host memory.
//
//	python -m poolkit build-library DIR
//	PKG_CONFIG_PATH=DIR/lib/pkgconfig POOLKIT_DEVICE=cpu go run pool.go
package main

// #cgo pkg-config: poolkit_cudnn
// #include <cudnn.h>
import "C"

import (
	"fmt"
	"log"
	"runtime"
	"strings"
	"unsafe"
)

func check(status C.cudnnStatus_t) {
	if status != C.CUDNN_STATUS_SUCCESS {
		var reason [256]C.char
		C.cudnnGetLastErrorString(&reason[0], C.size_t(len(reason)))
		log.Fatalf("%s: %s", C.GoString(C.cudnnGetErrorString(status)), C.GoString(&reason[0]))
	}
}

func data(values []float32) unsafe.Pointer { return unsafe.Pointer(&values[0]) }

func main() {
	runtime.LockOSThread() // the last error belongs to a thread
	x, dx := []float32{1, 5, 2, 0, 3, 4, 8, 6}, make([]float32, 8)
	y, dy := make([]float32, 2), []float32{10, 20}
	one, zero := data([]float32{1}), data([]float32{0})
	var handle C.cudnnHandle_t
	var pool C.cudnnPoolingDescriptor_t
	var xDesc, yDesc C.cudnnTensorDescriptor_t
	var n, c, h, w C.int

	check(C.cudnnCreate(&handle))
	defer C.cudnnDestroy(handle)
	check(C.cudnnCreatePoolingDescriptor(&pool))
	defer C.cudnnDestroyPoolingDescriptor(pool)
	check(C.cudnnCreateTensorDescriptor(&xDesc))
	defer C.cudnnDestroyTensorDescriptor(xDesc)
	check(C.cudnnCreateTensorDescriptor(&yDesc))
	defer C.cudnnDestroyTensorDescriptor(yDesc)
	check(C.cudnnSetPooling2dDescriptor(pool, C.CUDNN_POOLING_MAX, C.CUDNN_PROPAGATE_NAN, 2, 2, 0, 0, 2, 2))
	check(C.cudnnSetTensor4dDescriptor(xDesc, C.CUDNN_TENSOR_NCHW, C.CUDNN_DATA_FLOAT, 1, 1, 2, 4))
	check(C.cudnnGetPooling2dForwardOutputDim(pool, xDesc, &n, &c, &h, &w))
	check(C.cudnnSetTensor4dDescriptor(yDesc, C.CUDNN_TENSOR_NCHW, C.CUDNN_DATA_FLOAT, n, c, h, w))

	check(C.cudnnPoolingForward(handle, pool, one, xDesc, data(x), zero, yDesc, data(y)))
	check(C.cudnnPoolingBackward(
		handle, pool, one, yDesc, data(y), yDesc, data(dy), xDesc, data(x), zero, xDesc, data(dx)))
	fmt.Println("y =", strings.Trim(fmt.Sprint(y), "[]"))
	fmt.Println("dx =", strings.Trim(fmt.Sprint(dx), "[]"))
}
