"""A report as plain text, the same on a terminal and in a pipe."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from .registry import is_ours
from .report import BASELINE, BEST_PEER, Report, Result, by_pass, label, mean_ratio, ratios, seconds

_WORST = 4
_MANY_WINDOWS = 25
_CLIFF = 1.25


def duration(seconds: float | None) -> str:
    """
    >>> duration(0.00012345), duration(2.5)
    ('123 us', '2.50 s')
    """
    if seconds is None:
        return "-"
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{_figure(seconds * scale)} {unit}"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.{(value < 10) + (value < 100)}f}"


def aligned(lines: Sequence[Sequence[str]], left: int = 1) -> str:
    """Columns as wide as their cells: the first `left` flush left, the others flush right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    forms = [f"{{:{'<' if number < left else '>'}{width}}}" for number, width in enumerate(widths)]
    return "\n".join("  ".join(forms).format(*line).rstrip() for line in lines)


def text(report: Report) -> str:
    passes, names = by_pass(report), report["contenders"]
    parts = [aligned(list(report["machine"].items()), left=2)]
    parts += [_rows(title, results, names) for title, results in passes.items()]
    parts += ["\n".join(_notes(report["results"])), _overheads(report), _models(report)]
    parts += [_summary(title, results, names) for title, results in passes.items()]
    if report["suite"] == "everyday":
        parts.append(_cliffs(report["results"]))
    return "\n\n".join(filter(None, parts))


def _timed(results: list[Result], names: Sequence[str]) -> list[str]:
    return [name for name in names if ratios(results, name, "floor")]


def _rows(title: str, results: list[Result], names: list[str]) -> str:
    names = _timed(results, names)
    lines = [[title, "layout", "dtype", "floor", "time", "GB/s", *names, "peer's time", "speed-up"]]
    for result in results:
        ours = seconds(result, "poolkit")
        lines.append(
            [
                result["name"] + "*" * (result["overlap"] > _MANY_WINDOWS),
                result["layout"],
                result["dtype"],
                duration(result["floor"]),
                duration(ours),
                _figure(ours and result["bytes"] / ours / 1e9),
                *(
                    _figure(mean_ratio([result], name, "floor")) + "!" * (name in result["faults"])
                    for name in names
                ),
                duration(seconds(result, BEST_PEER)),
                _figure(mean_ratio([result], BEST_PEER, "poolkit")),
            ]
        )
    if all(map(is_ours, names)):
        lines = [line[:-2] for line in lines]
    return aligned(lines, left=3)


def _notes(results: list[Result]) -> Iterator[str]:
    if results:
        yield "Time and GB/s are poolkit's. Under each contender: its multiple of the floor."
        yield "Speed-up: the best peer's time over poolkit's."
    if any(result["overlap"] > _MANY_WINDOWS for result in results):
        yield f"*: more than {_MANY_WINDOWS} windows cover an input element."
    lacks = Counter(pair for result in results for pair in result["unsupported"].items())
    for (name, reason), count in sorted(lacks.items()):
        yield f"-: {name} {reason} ({count} of {len(results)})"
    faults = defaultdict(list)
    for result in results:
        for pair in result["faults"].items():
            faults[pair].append(f"{label(result)}, {result['pass']}")
    for (name, fault), (first, *others) in faults.items():
        yield f"!: {name} on {first}{f' and {len(others)} more' * bool(others)}: {fault}"


def _summary(title: str, results: list[Result], names: list[str]) -> str:
    """Geometric means, for all rows and for each layout and dtype, and then the worst rows."""
    groups = {"all": results}
    for key in ("layout", "dtype"):
        values = dict.fromkeys(result[key] for result in results)
        if len(values) > 1:
            groups |= {value: [r for r in results if r[key] == value] for value in values}
    rivals = _timed(results, [name for name in names if not is_ours(name)])
    rivals += [BEST_PEER] * (len(rivals) > 1)
    ours = _timed(results, [name for name in names if is_ours(name)])
    pairs = [(name, "floor") for name in ours + rivals] + [(r, o) for o in ours for r in rivals]
    lines = [[f"{title}, geometric means", "rows", *groups]]
    for who, base in pairs:
        means = (_figure(mean_ratio(group, who, base)) for group in groups.values())
        lines.append([f"{who} / {base}", str(len(ratios(results, who, base))), *means])
    worst = []
    for name in ours:
        rival = "cudnn" if name == "poolkit.cudnn" and "cudnn" in rivals else BEST_PEER
        for heading, found in [
            (f"highest {name} / floor", ratios(results, name, "floor")[::-1]),
            (f"lowest {rival} / {name}", ratios(results, rival, name)),
        ]:
            if found:
                listed = ", ".join(f"{row} {_figure(ratio)}" for ratio, row in found[:_WORST])
                worst.append(f"{heading}: {listed}")
    return "\n".join([aligned(lines), *worst])


def _cliffs(results: list[Result]) -> str:
    """The rows on which a peer is clearly faster, worst first, and then their count."""
    rivalled = [result for result in results if seconds(result, BEST_PEER)]
    ranked = [(mean_ratio([result], "poolkit", BEST_PEER) or 0, result) for result in rivalled]
    lines = [["row", "pass", "best peer", "time", "peer's time", "ratio"]]
    for ratio, result in sorted(ranked, key=lambda pair: -pair[0]):
        if ratio > _CLIFF:
            ours, best = seconds(result, "poolkit"), seconds(result, BEST_PEER)
            peer = next(name for name, time in result["seconds"].items() if time == best)
            times = duration(ours), duration(best), _figure(ratio)
            lines.append([label(result), result["pass"], peer, *times])
    count = (
        f"{len(lines) - 1} of {len(results)} rows are over {_CLIFF} times their best peer's time; "
        f"{len(results) - len(rivalled)} had no peer."
    )
    return f"{aligned(lines, left=3)}\n{count}" if len(lines) > 1 else count


def _overheads(report: Report) -> str:
    lines = []
    for overhead in report["overheads"]:
        show = duration if overhead["unit"] == "seconds" else _figure
        values = ", ".join(f"{name} {show(value)}" for name, value in overhead["values"].items())
        lines.append([overhead["name"], values])
    return aligned(lines, left=2)


def _models(report: Report) -> str:
    results = report.get("models")
    if not results:
        return ""
    ways, on_gpu = [way for way in results[0]["seconds"] if way != BASELINE], results[0]["busy"]
    head = ["model", "pass", "batch", BASELINE]
    for way in ways:
        head += [way, "speed-up", *(["busy", "memory"] if on_gpu else [])]
    lines = [head]
    for result in results:
        wall, busy, peak = result["seconds"], result["busy"], result["peak"]
        line = [result["name"], result["pass"], str(result["batch"]), duration(wall[BASELINE])]
        for way in ways:
            line += duration(wall[way]), _figure(wall[BASELINE] / wall[way])
            if on_gpu:
                line += _figure(busy[BASELINE] / busy[way]), _figure(peak[way] / peak[BASELINE])
        lines.append(line)
    notes = ["Times are a step's, by the wall clock. Speed-up: PyTorch's time over that way's."]
    if on_gpu:
        notes.append("Busy: the speed-up of the GPU's kernels. Memory: the peak over PyTorch's.")
    return "\n".join([aligned(lines, left=2), "", *notes])
