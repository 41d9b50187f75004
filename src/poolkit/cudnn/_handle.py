"""The handle: a device, an engine and a stream."""

import re
import weakref
from typing import Any

from . import _arguments as arguments
from . import _gpu, _nvidia
from ._engine import Engine
from ._enums import Status
from ._errors import bad_param, not_supported
from ._own import own_engine
from ._resource import Resource


def _open(device: Any, engine: str) -> Engine:
    label = f"cuda:{device}" if arguments.is_integer(device) else str(device).strip().lower()
    if label == "cpu":
        if engine == "cudnn":
            raise not_supported(
                "device is 'cpu', but engine 'cudnn' needs a GPU, as in device='cuda:0', "
                f"and NVIDIA's library: {_nvidia.INSTALL}"
            )
        return own_engine(None)
    match = re.fullmatch(r"cuda(?::([0-9]{1,9}))?", label)
    if not match:
        raise bad_param(f"device is {device!r}, but must be 'cpu', 'cuda' or like 'cuda:0'")
    if engine == "cudnn":
        _nvidia.library()
    gpu = _gpu.open_gpu(int(match[1]) if match[1] else None)
    return _nvidia.NvidiaEngine(gpu) if engine == "cudnn" else own_engine(gpu)


def _stream_address(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    # Older streams of PyTorch and CuPy lack the protocol.
    value = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    address = arguments.address(value, "stream")
    # 1 and 2 are the driver's names for the legacy and the per-thread default stream.
    if address is None or 2 < address < arguments.NULL_PAGE:
        raise bad_param(f"stream is {stream!r}, but must be a CUDA stream, its address or None")
    return address


class Handle(Resource[Engine]):
    """The device, engine and stream on which calls run.

    device: "cpu", "cuda:N", or "cuda" for the current GPU.
    engine: "poolkit" for generated kernels, or "cudnn" for NVIDIA's library.
    stream: a CUDA stream or its address. None means the current stream of a call's first array,
        or the default stream where it has only addresses.

    >>> with Handle() as handle:
    ...     handle.device, handle.engine, handle.stream
    ('cpu', 'poolkit', None)
    """

    _unusable = Status.NOT_INITIALIZED

    def __init__(self, device: Any = "cpu", engine: str = "poolkit", stream: Any = None) -> None:
        super().__init__()
        opened = _open(device, arguments.choice(engine, "engine", ("poolkit", "cudnn")))
        self._close = weakref.finalize(self, opened.close)
        # At exit the driver may already be gone, and takes its resources with it.
        self._close.atexit = False
        self._set(opened)
        self.stream = stream

    @property
    def device(self) -> str:
        """The device's name: "cpu", or one like "cuda:0"."""
        return _gpu.device_label(self._get().gpu)

    @property
    def engine(self) -> str:
        """The engine's name: "poolkit" or "cudnn"."""
        return self._get().name

    @property
    def stream(self) -> int | None:
        """The stream's address, or None. It can be assigned; the stream stays the caller's."""
        self._get()
        return self._stream

    @stream.setter
    def stream(self, stream: Any) -> None:
        address = None if stream is None else _stream_address(stream)
        if self._get().gpu is None and address:
            raise bad_param(f"stream is {stream!r}, but a handle on the CPU takes None or 0")
        self._stream = address

    def destroy(self) -> None:
        """Release the engine's resources. Work that is already on the stream goes on."""
        super().destroy()
        self._close()

    def __repr__(self) -> str:
        if not self.is_initialized:
            return super().__repr__()
        return f"Handle({self.device!r}, {self.engine!r}, {self.stream})"


class BorrowedHandle(Handle):
    """An engine on a given stream, for one call.

    Threads may share the handle that owns the engine, so its own stream must not change.
    """

    def __init__(self, engine: Engine, stream: int) -> None:
        self._state, self._stream = engine, stream
