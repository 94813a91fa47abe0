"""`utilcallbacks compare`: shows whether a fix worked, and fails CI past a slowdown."""

import argparse
import json
import math
from typing import Any

import msgspec
from rich.console import Console

from ..outputs.layout import plain
from ..records.findings import Finding
from ..reports import display
from ..reports.comparison import Change, Comparison, Kept, compare
from ..reports.loading import load
from ..reports.report import RunReport
from ..reports.run_metrics import FORMATS, KEY_METRICS, format_metric
from .terminal import CommandError, Subparsers, console, print_table

_EXIT_TOO_SLOW = 1
_SAME_WITHIN_PCT = 2


def add_parser(subparsers: Subparsers) -> None:
    """Add the command and its options."""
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
        type=_parse_percentage,
        help="exit with 1 if B is more than this many percent slower than A, as in 10",
    )
    parser.set_defaults(handler=_compare)


def _parse_percentage(given: str) -> float:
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
        runs = {"before": _describe_run(before), "after": _describe_run(after)}
        check = {"max_slowdown_pct": limit, "passed": passed}
        print(json.dumps(runs | msgspec.to_builtins(result) | check, indent=2))
    else:
        _print_comparison(console(), before, after, result)
    if limit is None:
        return 0
    if slowdown is None:  # a check that could not be made must not pass
        untimed = after if (result.figures["step_ms"].before or 0) > 0 else before
        raise CommandError(f"cannot check --max-slowdown: {untimed.path} has no timed step.")
    if not arguments.json or not passed:
        words = f"{result.measure} changed by {slowdown:+.1f}%, and the limit is +{limit:g}%."
        out = console(stderr=arguments.json)
        out.print(f"\n{'PASS' if passed else 'FAIL'}: {words}", style="green" if passed else "red")
    return 0 if passed else _EXIT_TOO_SLOW


def _describe_run(report: RunReport) -> dict[str, Any]:
    verdict = msgspec.to_builtins(report.verdict)
    return {"path": str(report.path), "outcome": report.outcome, "verdict": verdict}


def _print_comparison(
    out: Console, before: RunReport, after: RunReport, result: Comparison
) -> None:
    out.print(_headline(result), style="bold")
    for name, report in (("A", before), ("B", after)):
        out.print(plain(f"{name}: {report.path}"), style="dim")
    for note in result.notes:
        out.print(plain(note), style="yellow")
    out.print()
    rows = [
        _metric_row(name, change)
        for name, change in result.figures.items()
        if change.before is not None or change.after is not None or name in KEY_METRICS
    ]
    print_table(out, ("", "A", "B", "Change"), rows)
    out.print()
    for finding in result.gone:
        _print_finding(out, "gone", finding, style="green")
    for finding in result.new:
        _print_finding(out, "new", finding, style="red")
    for kept in result.kept:
        _print_finding(out, "kept", kept.after, suffix=_what_it_was(kept))
    if not (result.gone or result.new or result.kept):
        out.print("Neither run has a finding.")


def _print_finding(
    out: Console, status: str, finding: Finding, style: str | None = None, suffix: str = ""
) -> None:
    line = f"{status:<4}  {finding.severity:<7}  {display.one_line(finding, speed_up=False)}"
    out.print(plain(line + suffix), style=style if finding.severity == "warning" else "dim")


def _headline(result: Comparison) -> str:
    if result.slowdown_pct is None:
        return "Speed cannot be compared: a run has no timed step."
    if abs(result.slowdown_pct) < _SAME_WITHIN_PCT:
        return f"B is about as fast as A, by {result.measure}."
    ratio = max(1 + result.slowdown_pct / 100, 1e-6)
    difference = f"{ratio:.2f}x slower" if ratio > 1 else f"{1 / ratio:.2f}x faster"
    return f"B is {difference} than A, by {result.measure}."


def _metric_row(name: str, change: Change) -> list[str]:
    values = [format_metric(name, value) for value in (change.before, change.after)]
    return [FORMATS[name].label, *values, _format_change(name, change)]


def _format_change(name: str, change: Change) -> str:
    if change.before is None or change.after is None:
        return ""
    if name.endswith("_pct"):
        return f"{round(change.after) - round(change.before):+d} points"
    return f"{100 * (change.after / change.before - 1):+.1f}%" if change.before > 0 else ""


def _what_it_was(kept: Kept) -> str:
    """Return a finding's earlier severity and cost, as a suffix, where they have changed."""
    was: list[str] = [kept.before.severity] if kept.before.severity != kept.after.severity else []
    if kept.before.cost is not None and kept.before.cost != kept.after.cost:
        was.append(f"{kept.before.cost:.0%}")
    return f" (was {', '.join(was)})" if was else ""
