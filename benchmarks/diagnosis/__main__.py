"""Plants faults in real fits, fixes them, and compares the findings with what the fixes gave."""

import argparse
import re
import shutil
import sys
import tempfile
from pathlib import Path

from . import replay, score
from .cases import CASES
from .runs import run_missing


def main() -> int:
    """Runs the benchmark. The exit status is 1 if a target is missed or a case did not run."""
    parser = _parser()
    arguments = parser.parse_args()
    cases = [case for case in CASES if re.search(arguments.k, case.name)]
    if not cases:
        parser.error(f"no case matches {arguments.k!r}")
    if arguments.replay and arguments.device != "sim":
        parser.error("--replay keeps runs of the simulated GPU only")
    if arguments.replay and not arguments.replay.is_dir():
        parser.error(f"{arguments.replay} is not a folder")
    setups = [setup for case in cases for setup in case.setups]
    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.records or Path(temporary)
        if arguments.replay and (arguments.replay / replay.ARCHIVE).exists():
            replay.unpack(arguments.replay, root)
        if arguments.again:
            for setup in setups:
                shutil.rmtree(root / setup.name, ignore_errors=True)
        if not arguments.no_run:
            run_missing(setups, root, arguments.device)
        results = score.results(cases, root)
        _print_score(results, root)
        if unfinished := len(cases) - len(results):
            print(f"{unfinished} of {len(cases)} cases did not run.")
            return 1
        if arguments.replay:
            replay.save(score.results(CASES, root), root, arguments.replay)
        return 0 if score.summary(results, root).meets_targets else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diagnosis", description=__doc__)
    parser.add_argument("--device", choices=("sim", "cuda"), default="sim")
    parser.add_argument("-k", metavar="REGEX", default="", help="only cases whose name matches")
    store = parser.add_mutually_exclusive_group()
    store.add_argument(
        "--records", type=Path, metavar="DIR", help="keep the runs here, and reuse those it has"
    )
    store.add_argument(
        "--replay",
        type=Path,
        metavar="DIR",
        help="like --records, but in DIR's archive, and rewrite the expected findings beside it",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--again", action="store_true", help="replace these cases' runs in DIR")
    mode.add_argument("--no-run", action="store_true", help="only diagnose the runs in DIR again")
    return parser


def _print_score(results: list[score.Result], root: Path) -> None:
    print(score.case_table(results), score.summary_table(results, root), sep="\n\n")
    for setup, warnings in score.healthy_runs(results, root).items():
        if warnings:
            print(f"False alarm in {setup.name}: {', '.join(warnings)}")


if __name__ == "__main__":
    sys.exit(main())
