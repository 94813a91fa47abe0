"""`utilcallbacks compare`: whether a fix worked, and a check for CI."""

import argparse
import json
import math
from typing import Any

import msgspec
from rich.console import Console

from ..outputs.text import plain
from ..reports import display
from ..reports.comparison import Change, Comparison, Kept, compare
from ..reports.figures import LABELS, written
from ..reports.loading import load
from ..reports.report import RunReport
from .tables import print_table
from .terminal import CommandError, console

_TOO_SLOW = 1
_SAME_WITHIN_PCT = 2


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="show whether a fix worked, or fail CI past a slowdown",
        description="Compare step time, utilization, memory and findings of two recorded runs.",
        epilog="Exit code: 0, or 1 past --max-slowdown, or 2 if the runs cannot be compared.",
    )
    parser.add_argument("before", metavar="A", help="the run before: a record, or a folder")
    parser.add_argument("after", metavar="B", help="the run after")
    parser.add_argument("--json", action="store_true", help="print the comparison as JSON")
    parser.add_argument(
        "--max-slowdown",
        metavar="PERCENT",
        type=_percentage,
        help="exit with 1 if B is more than this many percent slower than A, as in 10",
    )
    parser.set_defaults(handler=_compare)


def _percentage(given: str) -> float:
    try:
        value = float(given.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{given!r} is not a percentage of 0 or more, such as 10")
    return value


def _compare(arguments: argparse.Namespace) -> int:
    before = load(arguments.before)
    after = load(arguments.after)
    result = compare(before, after)
    limit = arguments.max_slowdown
    slowdown = result.slowdown_pct
    passed = None if limit is None or slowdown is None else slowdown <= limit
    if arguments.json:
        runs = {"before": _run(before), "after": _run(after)}
        check = {"max_slowdown_pct": limit, "passed": passed}
        print(json.dumps(runs | msgspec.to_builtins(result) | check, indent=2))
    else:
        _print(console(), before, after, result)
    if limit is None:
        return 0
    if slowdown is None:  # a check that could not be made must not pass
        untimed = after if (result.figures["step_ms"].before or 0) > 0 else before
        raise CommandError(f"cannot check --max-slowdown: {untimed.path} has no timed step.")
    if not arguments.json or not passed:
        words = f"{result.measure} changed by {slowdown:+.1f}%, and the limit is +{limit:g}%."
        out = console(stderr=arguments.json)
        out.print(f"\n{'PASS' if passed else 'FAIL'}: {words}", style="green" if passed else "red")
    return 0 if passed else _TOO_SLOW


def _run(report: RunReport) -> dict[str, Any]:
    verdict = msgspec.to_builtins(report.verdict)
    return {"path": str(report.path), "outcome": report.outcome, "verdict": verdict}


def _print(out: Console, before: RunReport, after: RunReport, result: Comparison) -> None:
    out.print(_headline(result), style="bold")
    for name, report in (("A", before), ("B", after)):
        out.print(plain(f"{name}: {report.path}"), style="dim")
    for note in result.notes:
        out.print(plain(note), style="yellow")
    out.print()
    rows = [
        (LABELS[name][0], written(name, c.before), written(name, c.after), _change(name, c))
        for name, c in result.figures.items()
        if (c.before, c.after) != (None, None) or name in ("step_ms", "util_pct", "mem_peak_mib")
    ]
    print_table(out, ("", "A", "B", "Change"), rows)
    out.print()
    for word, style, lines in (
        ("gone", "green", [(f, display.one_line(f, gain=False)) for f in result.gone]),
        ("new", "red", [(f, display.one_line(f, gain=False)) for f in result.new]),
        ("kept", None, [(kept.after, _kept(kept)) for kept in result.kept]),
    ):
        for finding, line in lines:
            colour = style if finding.severity == "warning" else "dim"
            out.print(plain(f"{word:<4}  {finding.severity:<7}  {line}"), style=colour)
    if not (result.gone or result.new or result.kept):
        out.print("Neither run has a finding.")


def _headline(result: Comparison) -> str:
    if result.slowdown_pct is None:
        return "Speed cannot be compared: a run has no timed step."
    if abs(result.slowdown_pct) < _SAME_WITHIN_PCT:
        return f"B is about as fast as A, by {result.measure}."
    ratio = max(1 + result.slowdown_pct / 100, 1e-6)
    factor, way = (ratio, "slower") if ratio > 1 else (1 / ratio, "faster")
    return f"B is {factor:.2f}x {way} than A, by {result.measure}."


def _change(name: str, change: Change) -> str:
    if change.before is None or change.after is None:
        return ""
    if name.endswith("_pct"):
        return f"{round(change.after) - round(change.before):+d} points"
    return f"{100 * (change.after / change.before - 1):+.1f}%" if change.before > 0 else ""


def _kept(kept: Kept) -> str:
    was: list[str] = [kept.before.severity] if kept.before.severity != kept.after.severity else []
    if kept.before.cost is not None and kept.before.cost != kept.after.cost:
        was.append(f"{kept.before.cost:.0%}")
    line = display.one_line(kept.after, gain=False)
    return f"{line} (was {', '.join(was)})" if was else line
