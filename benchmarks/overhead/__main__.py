"""Measures what the monitor costs, and prints a Markdown table.

Each part runs in a process of its own. How long it took goes to standard error.
"""

import argparse
import multiprocessing
import os
import sys
import time

from .parts import DEFAULT, ON_REQUEST, PARTS, print_rows


def main() -> int:
    """Runs the benchmark. The exit status is 1 if a part failed."""
    arguments = _parse_arguments()
    options = {key: value for key, value in vars(arguments).items() if value is not None}
    os.environ |= {
        "TEST_DEVICE": arguments.device,
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check starts CUDA, which no fork can use
    }
    print("| Measurement | Result |\n|---|---|", flush=True)
    spawn = multiprocessing.get_context("spawn")
    failed = False
    started = time.monotonic()
    for name in arguments.parts or DEFAULT:
        part_started = time.monotonic()
        process = spawn.Process(target=print_rows, args=(PARTS[name], options))
        process.start()
        process.join()
        if process.exitcode:
            failed = True
            print(
                f"| The part `{name}` | failed, with exit status {process.exitcode} |", flush=True
            )
        print(f"{name} took {time.monotonic() - part_started:.0f} s", file=sys.stderr)
    print(f"All parts took {(time.monotonic() - started) / 60:.1f} min", file=sys.stderr)
    return int(failed)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"by default {', '.join(DEFAULT)}; on request {', '.join(ON_REQUEST)}",
    )
    parser.add_argument("--device", choices=("sim", "cuda"), default="sim")
    parser.add_argument("--rounds", type=int, help="how often to repeat a measurement")
    parser.add_argument(
        "--seconds", type=float, help="the length of a fit; over 40 adds a row from 40 s in"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    if any(size is not None and size <= 0 for size in (arguments.rounds, arguments.seconds)):
        parser.error("--rounds and --seconds must be above 0")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
