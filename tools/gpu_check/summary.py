"""Writes the results as Markdown to paste into a report."""

import re
from collections.abc import Iterator, Mapping, Sequence

from .outcomes import Outcomes
from .parts import Result

MAX_NAMED_FAILURES = 40
SIMULATED = "**Simulated:** this ran on the stand-in for CUDA, and not on a physical GPU."
_ABSOLUTE_PATH = re.compile(r"(?<![\w.])/[\w.][^\s'\"`|\]),]*")


def summary(
    machine: Mapping[str, str], results: Sequence[Result], seconds: float, simulated: bool
) -> str:
    """The summary. It quotes no error and no absolute path, as those may name the user or host."""
    verdict = "FAILED" if any(result.problem for result in results) else "passed"
    facts = {**machine, "Time taken": f"{seconds / 60:.1f} min"}
    rows = (f"| {one.title} | {one.problem or 'passed'} | {one.seconds:.0f} s |" for one in results)
    blocks = [
        f"## utilcallbacks on {'a simulated' if simulated else 'a'} GPU: {verdict}",
        *([SIMULATED] if simulated else []),
        "\n".join(f"- {name}: {value}" for name, value in facts.items()),
        "\n".join(["| Part | Outcome | Time |", "|---|---|---|", *rows]),
    ]
    for result in results:
        if details := "\n\n".join(_test_blocks(result.tests)) if result.tests else result.tables:
            blocks += [f"### {result.title}", details]
    return _ABSOLUTE_PATH.sub("(path)", "\n\n".join(blocks)) + "\n"


def _test_blocks(tests: Outcomes) -> Iterator[str]:
    yield (
        f"{tests.passed} passed, {len(tests.failed)} failed, {tests.skipped.total()} skipped, "
        f"{tests.not_run} did not run."
    )
    lines = [f"- Ended in `{test}`" for test in tests.unfinished]
    lines += [f"- Failed: `{test}`" for test in tests.failed[:MAX_NAMED_FAILURES]]
    if more := tests.failed[MAX_NAMED_FAILURES:]:
        lines.append(f"- Failed: {len(more)} more")
    lines += [f"- Skipped {count}: {reason}" for reason, count in tests.skipped.most_common()]
    if lines:
        yield "\n".join(lines)
