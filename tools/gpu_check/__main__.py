"""Runs the hardware scenarios and short benchmarks on this machine's GPU, in under ten minutes.

It ends in a summary to paste into a report. Nothing else should use the GPU meanwhile.
"""

import argparse
import sys
import time

from tools import simcuda

from . import machine
from .parts import PARTS, ROOT, TIME_LIMIT_S, Result, run
from .summary import summary

FOLDER = ROOT / "build" / "gpu-check"


def main() -> int:
    """Runs the check. The exit status is 1 unless every part ran and passed."""
    argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__).parse_args()
    started = time.monotonic()
    facts = machine.describe()
    FOLDER.mkdir(parents=True, exist_ok=True)
    results = []
    try:
        for number, part in enumerate(PARTS, 1):
            print(f"{number}/{len(PARTS)} {part.title}", file=sys.stderr)
            results.append(run(part, started + TIME_LIMIT_S - time.monotonic(), FOLDER))
    except KeyboardInterrupt:
        results += [Result(part.title, "interrupted") for part in PARTS[len(results) :]]
    text = summary(facts, results, time.monotonic() - started, simcuda.ACTIVE)
    (FOLDER / "summary.md").write_text(text, encoding="utf-8")
    print(f"The logs and summary.md are in {FOLDER.relative_to(ROOT)}.\n", file=sys.stderr)
    print(text)
    return int(any(result.problem for result in results))


if __name__ == "__main__":
    sys.exit(main())
