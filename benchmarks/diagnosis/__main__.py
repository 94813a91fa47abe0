"""Plants faults in real fits, fixes them, and compares the findings with what the fixes gave."""

import argparse
import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

from . import score
from .cases import CASES
from .runs import run_missing


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diagnosis", description=__doc__)
    parser.add_argument("--device", choices=("sim", "cuda"), default="sim")
    parser.add_argument("-k", metavar="REGEX", default="", help="only cases whose name matches")
    parser.add_argument(
        "--records", type=Path, metavar="DIR", help="keep the runs here, and reuse those it has"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--again", action="store_true", help="replace these cases' runs in DIR")
    mode.add_argument("--no-run", action="store_true", help="only diagnose the runs in DIR again")
    arguments = parser.parse_args()
    cases = [case for case in CASES if re.search(arguments.k, case.name)]
    if not cases:
        parser.error(f"no case matches {arguments.k!r}")
    setups = [setup for case in cases for setup in case.setups]
    with contextlib.ExitStack() as stack:
        root = arguments.records or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for setup in setups if arguments.again else ():
            shutil.rmtree(root / setup.name, ignore_errors=True)
        if not arguments.no_run:
            run_missing(setups, root, arguments.device)
        results = [result for case in cases if (result := score.result(case, root))]
        print(score.case_table(results), score.summary_table(results, root), sep="\n\n")
        for setup, warnings in score.healthy_runs(results, root).items():
            if warnings:
                print(f"False alarm in {setup.name}: {', '.join(warnings)}")
        if unfinished := len(cases) - len(results):
            print(f"{unfinished} of {len(cases)} cases did not run.")
        return 0 if score.summary(results, root).meets_targets and not unfinished else 1


if __name__ == "__main__":
    sys.exit(main())
