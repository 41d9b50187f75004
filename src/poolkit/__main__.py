"""The command line: `python -m poolkit bench`, `demo` or `info`."""

import argparse
import sys
from collections.abc import Sequence

from ._bench import command, machine, table


def _info(_: argparse.Namespace) -> int:
    facts = {**machine.describe(gpus=True), "cache": machine.describe_cache()}
    print(table.aligned(list(facts.items()), left=2))
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m poolkit")
    commands = parser.add_subparsers(required=True, dest="command")
    bench = commands.add_parser("bench", help="time poolkit beside a copy and other libraries")
    bench.add_argument("--device", type=str.lower, choices=("cpu", "cuda"), default="cpu")
    command.add_arguments(bench)
    bench.set_defaults(run=command.run)
    commands.add_parser("info", help="show the devices, threads and cache").set_defaults(run=_info)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except (ValueError, TypeError, ImportError, OSError, MemoryError) as error:
        parser.exit(2, f"{parser.prog} {options.command}: error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
