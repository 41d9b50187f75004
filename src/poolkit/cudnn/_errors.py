"""The one exception of this interface."""

from ._enums import PREFIXES, Status


class CudnnError(RuntimeError):
    """A call failed. `status` is cuDNN's code, and the message says what was wrong.

    >>> print(CudnnError(Status.BAD_PARAM, "x is null"))
    CUDNN_STATUS_BAD_PARAM: x is null
    """

    __module__ = "poolkit.cudnn"

    def __init__(self, status: int, reason: str = "") -> None:
        super().__init__(status, reason)
        self.status = Status(status)

    def __str__(self) -> str:
        name, reason = PREFIXES[Status] + self.status.name, self.args[1]
        return f"{name}: {reason}" if reason else name


def nearest_status(code: int) -> Status:
    """A failure's status. A code that `Status` does not name is reported as its category."""
    known = [n for n in (code, code // 1000 * 1000) if n and n in list(Status)]
    return Status(known[0]) if known else Status.INTERNAL_ERROR


def bad_param(reason: object) -> CudnnError:
    return CudnnError(Status.BAD_PARAM, str(reason))


def not_supported(reason: str) -> CudnnError:
    return CudnnError(Status.NOT_SUPPORTED, reason)
