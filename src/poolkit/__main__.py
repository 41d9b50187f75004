"""The command line: `python -m poolkit bench`, `build-library`, `demo` or `info`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from . import _demo
from ._bench import command, machine, table


def _info(_: argparse.Namespace) -> int:
    facts = {**machine.describe(gpus=True), "cache": machine.describe_cache()}
    print(table.aligned(list(facts.items()), left=2))
    return 0


def _build_library(options: argparse.Namespace) -> int:
    from ._library import builder

    print(*builder.build(options.folder), sep="\n")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m poolkit")
    add = parser.add_subparsers(required=True, dest="command").add_parser
    on_device = argparse.ArgumentParser(add_help=False)
    on_device.add_argument("--device", type=str.lower, choices=("cpu", "cuda"), default="cpu")

    bench = add("bench", parents=[on_device], help="time poolkit beside a copy and its peers")
    command.add_arguments(bench)
    bench.set_defaults(run=command.run)

    library = add("build-library", help="compile cuDNN's C interface, for programs to link to")
    library.add_argument("folder", type=Path, metavar="DIR", help="gets include/ and lib/")
    library.set_defaults(run=_build_library)

    demo = add("demo", parents=[on_device], help="pool a photograph, check it and draw it")
    demo.add_argument("--picture", type=command.output_path, default="demo.png", metavar="FILE")
    demo.set_defaults(run=lambda options: _demo.run(options.device, options.picture))

    add("info", help="show the devices, threads and kernel cache").set_defaults(run=_info)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except (ValueError, TypeError, ImportError, OSError, MemoryError) as error:
        parser.exit(2, f"{parser.prog} {options.command}: error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
