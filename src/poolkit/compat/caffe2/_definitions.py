"""Recorded operators and nets: plain values with the field names of Caffe2's messages."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class OperatorDef:
    type: str
    input: list[str]
    output: list[str]
    arg: dict[str, Any] = field(default_factory=dict)
    engine: str = ""
    name: str = ""
    control_input: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.type}({', '.join(self.input)}) -> {', '.join(self.output)}"


@dataclass
class NetDef:
    name: str
    op: list[OperatorDef] = field(default_factory=list)


def blob_name(blob: Any, argument: str) -> str:
    if not isinstance(blob, str):
        raise TypeError(f"{argument} is {blob!r}, but must be a name or a BlobReference")
    return str(blob)


def blob_names(blobs: Any, argument: str) -> list[str]:
    """The names of one blob, or of a list or tuple of blobs."""
    if isinstance(blobs, list | tuple):
        return [blob_name(blob, f"an entry of {argument}") for blob in blobs]
    return [blob_name(blobs, argument)]


def refuse_device_option(device_option: Any) -> None:
    if device_option is not None:
        raise ValueError(
            f"device_option is {device_option!r}, but must be None: operators run where their "
            "inputs are, so feed a CuPy array or a CUDA tensor to use a GPU"
        )
