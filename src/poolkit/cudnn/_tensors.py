"""Tensor and filter descriptors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from poolkit._problem.axis import MAX_VOLUME
from poolkit._problem.layout import Layout, dense_strides, same_places

from . import _arguments as arguments
from ._enums import DataType, TensorFormat
from ._errors import bad_param, not_supported
from ._memory import array_layout, as_memory
from ._resource import Resource

DIM_MAX = 8


class TensorFields(NamedTuple):
    dtype: DataType
    dims: tuple[int, ...]
    strides: tuple[int, ...]


class FilterFields(NamedTuple):
    dtype: DataType
    format: TensorFormat
    dims: tuple[int, ...]


def _dims(value: Any, least: int) -> tuple[int, ...]:
    dims = arguments.integers(value, "dims")
    arguments.check_count(len(dims), "dims", least, DIM_MAX)
    return dims


def _four(dims: tuple[int, ...]) -> tuple[int, ...]:
    if len(dims) != 4:
        raise bad_param(f"the descriptor has dims {dims}, but a 4-d getter needs four")
    return dims


def packed_strides(dims: tuple[int, ...], format: TensorFormat) -> tuple[int, ...]:
    first, channels, *rest = range(len(dims))
    order = (first, *rest, channels) if format is TensorFormat.NHWC else (first, channels, *rest)
    return dense_strides(dims, order, 1)


def common_format(*layouts: Layout) -> TensorFormat | None:
    """A format in which all layouts are dense, ignoring the strides of dimensions of length 1."""

    def is_dense(layout: Layout, format: TensorFormat) -> bool:
        steps = packed_strides(layout.shape, format)
        strides = tuple([step * layout.dtype.size for step in steps])
        return same_places(layout, layout._replace(strides=strides))

    formats = TensorFormat.NCHW, TensorFormat.NHWC
    return next((f for f in formats if all(is_dense(layout, f) for layout in layouts)), None)


def _layout(code: DataType, dims: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    dtype = arguments.DTYPES[code]
    layout = Layout(dims, tuple([stride * dtype.size for stride in strides]), dtype)
    if layout.extent[1] >= MAX_VOLUME:
        raise not_supported(f"dims are {dims} and strides {strides}, but the limit is 2**60 bytes")
    return layout


class TensorDescriptor(Resource[Layout]):
    """An element type, 2 to 8 dimensions as (N, C, ...), and strides in elements.

    It is empty without arguments, and otherwise set as by `set`.

    >>> with TensorDescriptor("float32", (10, 5, 2, 4), format=TensorFormat.NHWC) as tensor:
    ...     tensor.get().strides, tensor.size_in_bytes
    ((40, 1, 20, 5), 1600)
    """

    def __init__(
        self, dtype: Any = None, dims: Any = None, strides: Any = None, format: Any = None
    ) -> None:
        super().__init__()
        if any(argument is not None for argument in (dtype, dims, strides, format)):
            self.set(dtype, dims, strides, format)

    @classmethod
    def from_array(cls, array: Any) -> Self:
        """The descriptor of an array of logical shape (N, C, ...) with positive strides."""
        layout = array_layout(array, "array")
        return cls(layout.dtype.name, layout.shape, element_strides(layout, "array"))

    def set(
        self,
        dtype: Any,
        dims: Sequence[int],
        strides: Sequence[int] | None = None,
        format: Any = None,
    ) -> None:
        """Describe a tensor with `strides`, or else one dense in `format` (NCHW by default)."""
        code, dims = arguments.data_type(dtype), _dims(dims, 2)
        if strides is None:
            strides = packed_strides(
                dims, arguments.tensor_format("NCHW" if format is None else format)
            )
        elif format is not None:
            raise bad_param(f"strides is {strides!r} and format {format!r}, but give only one")
        else:
            strides = arguments.integers(strides, "strides")
        if len(strides) != len(dims):
            raise bad_param(f"strides is {strides}, but needs one entry for each of dims {dims}")
        self._set(_layout(code, dims, strides))

    def set_4d(self, format: Any, dtype: Any, n: int, c: int, h: int, w: int) -> None:
        """Describe a dense 4-d tensor, as `cudnnSetTensor4dDescriptor` does."""
        self.set(dtype, (n, c, h, w), format=arguments.tensor_format(format))

    def get(self) -> TensorFields:
        """Return `(dtype, dims, strides)`."""
        dims, strides, dtype = self._get()
        steps = tuple([stride // dtype.size for stride in strides])
        return TensorFields(arguments.DATA_TYPES[dtype], dims, steps)

    def get_4d(self) -> tuple[int, ...]:
        """Return `(dtype, n, c, h, w, n_stride, c_stride, h_stride, w_stride)`."""
        dtype, dims, strides = self.get()
        return dtype, *_four(dims), *strides

    @property
    def size_in_bytes(self) -> int:
        """The bytes from the first element to the end of the last, gaps included."""
        return self._get().extent[1]

    def bind(self, memory: Any) -> "BoundTensor":
        """A tensor argument: an address, a ctypes pointer, a buffer or an array, so described."""
        self._get()
        return BoundTensor(self, as_memory(memory))


class BoundTensor:
    """A descriptor with memory. It keeps both alive, and follows the descriptor's changes."""

    __slots__ = ("descriptor", "memory")

    def __init__(self, descriptor: TensorDescriptor, memory: Any) -> None:
        self.descriptor, self.memory = descriptor, memory


def is_null(tensor: Any) -> bool:
    """Whether the tensor is None, or a descriptor bound to a null address."""
    if type(tensor) is BoundTensor:
        return type(tensor.memory) is int and tensor.memory == 0
    return tensor is None


class FilterDescriptor(Resource[FilterFields]):
    """An element type, a format and 3 to 8 dimensions as (K, C, ...).

    No call here takes a filter; it lets a program's set-up code port whole.

    >>> FilterDescriptor("float16", TensorFormat.NCHW, (8, 3, 5, 5)).get().dims
    (8, 3, 5, 5)
    """

    def __init__(self, dtype: Any = None, format: Any = None, dims: Any = None) -> None:
        super().__init__()
        if any(argument is not None for argument in (dtype, format, dims)):
            self.set(dtype, format, dims)

    @classmethod
    def from_array(cls, array: Any) -> Self:
        """The descriptor of an array of logical shape (K, C, ...) that is dense in a format."""
        layout = array_layout(array, "array")
        dims, format = _dims(layout.shape, 3), common_format(layout)
        if format is None:
            raise bad_param(
                f"array has shape {dims} and byte strides {layout.strides}, "
                "but must be NCHW or NHWC"
            )
        return cls(layout.dtype.name, format, dims)

    def set(self, dtype: Any, format: Any, dims: Sequence[int]) -> None:
        """Describe a filter, as `cudnnSetFilterNdDescriptor` does."""
        code, format = arguments.data_type(dtype), arguments.tensor_format(format)
        self._set(FilterFields(code, format, _dims(dims, 3)))

    def set_4d(self, dtype: Any, format: Any, k: int, c: int, h: int, w: int) -> None:
        """Describe a 4-d filter, as `cudnnSetFilter4dDescriptor` does."""
        self.set(dtype, format, (k, c, h, w))

    def get(self) -> FilterFields:
        """Return `(dtype, format, dims)`."""
        return self._get()

    def get_4d(self) -> tuple[int, ...]:
        """Return `(dtype, format, k, c, h, w)`."""
        dtype, format, dims = self._get()
        return dtype, format, *_four(dims)

    @property
    def size_in_bytes(self) -> int:
        """The bytes of a dense filter."""
        dtype, format, dims = self._get()
        return _layout(dtype, dims, packed_strides(dims, format)).extent[1]


def element_strides(layout: Layout, name: str) -> tuple[int, ...]:
    """An array's strides as a descriptor holds them."""
    size = layout.dtype.size
    steps = [stride // size if stride % size == 0 else 0 for stride in layout.strides]
    if any(step < 1 < length for step, length in zip(steps, layout.shape, strict=True)):
        raise bad_param(
            f"{name} has byte strides {layout.strides}, but a descriptor's must be positive "
            f"multiples of {size}; poolkit's engine takes such an array without a descriptor"
        )
    return tuple([max(step, 1) for step in steps])


def check_compatible(dtype: Any, *descriptors: Any) -> None:
    """Raise a `CudnnError` unless every descriptor is set, and each that has a type has `dtype`.

    >>> check_compatible("float64", TensorDescriptor("float32", (2, 3)))
    Traceback (most recent call last):
    poolkit.cudnn.CudnnError: CUDNN_STATUS_BAD_PARAM: descriptors[0] is FLOAT, but must be DOUBLE
    """
    code = arguments.data_type(dtype)
    for number, descriptor in enumerate(descriptors):
        name = f"descriptors[{number}]"
        if not isinstance(descriptor, Resource):
            raise bad_param(f"{name} is a {type(descriptor).__name__}, but must be a descriptor")
        descriptor._get()
        if isinstance(descriptor, TensorDescriptor | FilterDescriptor):
            found = descriptor.get().dtype
            if found is not code:
                raise bad_param(f"{name} is {found.name}, but must be {code.name}")
