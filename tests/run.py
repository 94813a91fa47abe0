"""Runs all the tests, in as many pytest processes as they need: `python -m tests.run [--gpu]`.

Two processes run at a time, the longest first. The real-time tests run last, alone.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.beds import ROOT, SEPARATE_BEDS, TIMING

LIGHTNING = "tests/integration/lightning"
OPS = f"{LIGHTNING}/test_ops*.py"


def passes(arguments):
    """Run pytest, and print its output in one piece. A crash or an empty collection fails."""
    command = [sys.executable, "-m", "pytest", "-q", "--disable-warnings", *arguments]
    done = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    outcome = f"FAILED with exit status {done.returncode}" if done.returncode else "passed"
    print(f"\n== {arguments[0]}: {outcome}\n{done.stdout}", end="", flush=True)
    return done.returncode == 0


def relative(paths):
    return [str(path.relative_to(ROOT)) for path in paths]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="run the torch tests on CUDA")
    if parser.parse_args().gpu:
        ops = relative(sorted(ROOT.glob(OPS)))
        halves = [
            [LIGHTNING, f"--ignore-glob={OPS}", "tests/integration/cuda"],
            ["tests/integration/keras_torch", "tests/integration/transformers", *ops],
        ]
        together = [[*half, "-m", "gpu"] for half in halves]
        alone = [["tests/timing/lightning", "-m", "gpu"]]
    else:
        timing = relative(bed for bed in SEPARATE_BEDS if bed.is_relative_to(TIMING))
        beds = [bed for bed in relative(SEPARATE_BEDS) if bed not in timing]
        beds.sort(key=lambda bed: "tensorflow" not in bed)
        the_rest = ["tests", *(f"--ignore={path}" for path in (LIGHTNING, *beds, *timing))]
        together = [the_rest, [LIGHTNING], *([bed] for bed in beds)]
        alone = [[bed] for bed in timing]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(passes, together))
    results += map(passes, alone)
    print(f"\n{results.count(False)} of {len(results)} processes failed")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
