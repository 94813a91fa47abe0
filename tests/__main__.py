"""python -m tests [BED ...] [pytest's options]: each bed in a process of its own, two at a time.

"plain" is the tests outside tests/integration/, which import no framework. "lightning" is the
longest, and runs as two halves. Scenarios measure time, and two beds disturb each other, so a few
that fail run once more when the machine is quiet.
"""

import glob
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.conftest import BEDS

LONGEST_FIRST = ("lightning", "keras_tensorflow", "plain")
MOST_RUN_AGAIN = 5
OPS = "tests/integration/lightning/test_ops*.py"
SELECTIONS = {
    "plain": [],
    "lightning": ["tests/integration/lightning", f"--ignore-glob={OPS}"],
    "lightning_ops": sorted(glob.glob(OPS)),
}


def run(bed: str, options: list[str]) -> list[str]:
    """The failures. One that is not a test's, such as a crash, stands as the bed's name."""
    paths = SELECTIONS.get(bed, [f"tests/integration/{bed}"])
    command = [sys.executable, "-m", "pytest", "-q", "--disable-warnings", *paths, *options]
    command += ["-o", f"cache_dir=.pytest_cache/{bed}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"\n== {bed}\n{done.stdout}", end="", flush=True)
    if done.returncode in (0, 5):  # 5: its tests are all skipped or deselected
        return []
    return re.findall(r"^(?:FAILED|ERROR) (\S+)", done.stdout, re.MULTILINE) or [bed]


def main() -> int:
    known = list(dict.fromkeys([*LONGEST_FIRST, *BEDS]))
    beds = [bed for bed in known if bed in sys.argv] or known
    if "lightning" in beds:
        beds.insert(2, "lightning_ops")
    options = [argument for argument in sys.argv[1:] if argument not in known]
    with ThreadPoolExecutor(2) as pool:
        failures = dict(zip(beds, pool.map(lambda bed: run(bed, options), beds), strict=True))
    for bed, tests in failures.items():
        if 0 < len(tests) <= MOST_RUN_AGAIN and tests != [bed]:
            print(f"\nOnce more, alone: {' '.join(tests)}")
            failures[bed] = run(bed, [*options, "--last-failed"])
    if failed := [test for tests in failures.values() for test in tests]:
        print(f"\nFAILED: {', '.join(failed)}")
    return int(bool(failed))


sys.exit(main())
