"""LLVM IR -> machine code or assembly."""

import functools
from typing import Any

import llvmlite.binding as llvm

from .target import Target


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def _machine(target: Target) -> Any:
    _initialise()
    is_ptx = target.triple.startswith("nvptx")  # the tests compile a GPU's kernels for the host
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.features,
        opt=2,
        reloc="default" if is_ptx else "pic",
        codemodel="default" if is_ptx else "small",
    )


def _module(text: str, target: Target) -> Any:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(_machine(target).target_data)
    module.verify()
    return module


def to_object(text: str, target: Target) -> bytes:
    return bytes(_machine(target).emit_object(_module(text, target)))


def to_assembly(text: str, target: Target) -> str:
    return str(_machine(target).emit_assembly(_module(text, target)))
