"""How reading a record, and making its page, scale with its length.

    python -m benchmarks.records.scaling [EPOCHS ...]

The records are synthetic: a window and an epoch line for each 6 s epoch, so that 100,000 epochs
make a week. Time is the least CPU time of three runs. Memory is Python's peak, from another run.
"""

import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from tests.unit.reports.records import SVD, encoded, fit
from utilcallbacks import load
from utilcallbacks.records.units import size
from utilcallbacks.reports.html import page


def measure(file: Path) -> tuple[float, int, int]:
    """Seconds and peak bytes to load it, and the bytes of its page."""
    times = []
    for _ in range(3):
        began = time.process_time()
        load(file)
        times.append(time.process_time() - began)
    tracemalloc.start()
    report = load(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), peak, len(page(report).encode())


def main(lengths: list[int]) -> None:
    print("| Epochs | Record | Time to load | Ratio | Peak memory | Ratio | Page |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    previous = None
    for epochs in lengths:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "run.jsonl"
            with file.open("wb") as out:
                entries = fit(epochs=epochs, step_ms=40.3, input_ms=20.2, cpu_op=SVD)
                out.writelines(encoded([entry]) for entry in entries)
            length = file.stat().st_size
            seconds, peak, page_bytes = measure(file)
        slower = f"{seconds / previous[0]:.1f}" if previous else ""
        larger = f"{peak / previous[1]:.1f}" if previous else ""
        print(
            f"| {epochs:,} | {size(length)} | {seconds:.2f} s | {slower} | {size(peak)} "
            f"| {larger} | {page_bytes / 1e6:.1f} MB |"
        )
        previous = seconds, peak


if __name__ == "__main__":
    main([int(given) for given in sys.argv[1:]] or [1_000, 10_000, 100_000])
