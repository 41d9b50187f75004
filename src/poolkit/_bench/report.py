"""A run's results, and the JSON file that keeps them. Later releases must open every version."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from .registry import is_ours

FORMAT = "poolkit-bench"
VERSION = 1
BEST_PEER = "best peer"

Result = TypedDict(
    "Result",
    {
        "name": str,
        "pool": str,
        "shape": list[int],
        "layout": str,
        "dtype": str,
        "overlap": int,
        "pass": str,
        "bytes": int,
        "floor": float,
        "seconds": dict[str, float],
        "unsupported": dict[str, str],
        "faults": dict[str, str],
    },
)

BASELINE = "PyTorch"

ModelResult = TypedDict(
    "ModelResult",
    {
        "name": str,
        "pass": str,
        "batch": int,
        "seconds": dict[str, float],
        "busy": dict[str, float],
        "peak": dict[str, int],
    },
)


class Overhead(TypedDict):
    name: str
    unit: str
    values: dict[str, float]


class Report(TypedDict):
    format: str
    version: int
    suite: str
    device: str
    machine: dict[str, str]
    contenders: list[str]
    results: list[Result]
    overheads: list[Overhead]
    models: NotRequired[list[ModelResult]]


def new(suite: str, device: str, machine: dict[str, str], contenders: list[str]) -> Report:
    return Report(
        format=FORMAT,
        version=VERSION,
        suite=suite,
        device=device,
        machine=machine,
        contenders=contenders,
        results=[],
        overheads=[],
    )


def save(report: Report, path: Path) -> None:
    path.write_text(json.dumps(report, indent=1) + "\n")


def load(path: Path) -> Report:
    try:
        report: Any = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by the benchmark's --json")
    if report.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has version {report.get('version')}, but this poolkit reads up to {VERSION}"
        )
    _check_fields([report], Report, str(path))
    _check_fields(report["results"], Result, f"a result in {path}")
    _check_fields(report["overheads"], Overhead, f"an overhead in {path}")
    _check_fields(report.get("models", []), ModelResult, f"a model in {path}")
    return report  # type: ignore[return-value]


def _check_fields(entries: Iterable[Any], kind: Any, name: str) -> None:
    for entry in entries:
        if missing := kind.__required_keys__ - set(entry):
            raise ValueError(f"{name} lacks {', '.join(sorted(missing))}")


def label(result: Result) -> str:
    return f"{result['name']} {result['layout']} {result['dtype']}"


def by_pass(report: Report) -> dict[str, list[Result]]:
    passes: dict[str, list[Result]] = {}
    for result in report["results"]:
        passes.setdefault(result["pass"], []).append(result)
    return passes


def seconds(result: Result, who: str) -> float | None:
    """Those of a contender, of `BEST_PEER` or of "floor"."""
    if who == BEST_PEER:
        return min((s for name, s in result["seconds"].items() if not is_ours(name)), default=None)
    return result["floor"] if who == "floor" else result["seconds"].get(who)


def ratios(results: Iterable[Result], who: str, base: str) -> list[tuple[float, str]]:
    """`who`'s time over `base`'s with the row's label, wherever both have one, ascending."""
    timed = [(seconds(result, who), seconds(result, base), label(result)) for result in results]
    return sorted((above / below, row) for above, below, row in timed if above and below)


def mean_ratio(results: Iterable[Result], who: str, base: str) -> float | None:
    found = ratios(results, who, base)
    return statistics.geometric_mean(ratio for ratio, _ in found) if found else None
