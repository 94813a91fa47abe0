"""python -m tests [BED ...] [pytest's options]: each bed in a process of its own, two at a time.

"plain" is the tests outside tests/scenarios/, which import no framework.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.conftest import BEDS

LONGEST_FIRST = ("lightning", "keras_tensorflow")


def run(bed: str, options: list[str]) -> bool:
    paths = [] if bed == "plain" else [f"tests/scenarios/{bed}"]
    command = [sys.executable, "-m", "pytest", "-q", "--disable-warnings", *paths, *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"\n== {bed}\n{done.stdout}", end="", flush=True)
    return done.returncode in (0, 5)  # 5: its tests are all skipped or deselected


def main() -> int:
    known = list(dict.fromkeys([*LONGEST_FIRST, *BEDS, "plain"]))
    beds = [bed for bed in known if bed in sys.argv] or known
    options = [argument for argument in sys.argv[1:] if argument not in known]
    with ThreadPoolExecutor(2) as pool:
        passed = list(pool.map(lambda bed: run(bed, options), beds))
    if failed := [bed for bed, ok in zip(beds, passed, strict=True) if not ok]:
        print(f"\nFAILED: {', '.join(failed)}")
    return int(bool(failed))


sys.exit(main())
