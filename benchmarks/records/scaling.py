"""Measures how reading a record, and making its page, scale with its length.

    python -m benchmarks.records.scaling [EPOCHS ...]

The records are synthetic: a window and an epoch line for each 6 s epoch, so that 100,000 epochs
make a week. Time is the least CPU time of three runs. Memory is Python's peak, from another run.
"""

import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from benchmarks.records.synthetic import START, entries
from utilcallbacks import load
from utilcallbacks.records.units import size
from utilcallbacks.records.writer import RecordWriter
from utilcallbacks.reports.html import page


def write_record(folder: Path, epochs: int) -> Path:
    writer = RecordWriter(folder, START)
    for entry in entries(epochs):
        writer.write(entry)
    writer.close()
    return writer.path


def measure(file: Path) -> tuple[float, int, int]:
    """Return the seconds and peak bytes to load a record, and the bytes of its page."""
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
    previous_seconds = None
    previous_peak = None
    for epochs in lengths:
        with tempfile.TemporaryDirectory() as folder:
            file = write_record(Path(folder), epochs)
            length = file.stat().st_size
            seconds, peak, page_bytes = measure(file)
        slower = f"{seconds / previous_seconds:.1f}" if previous_seconds else ""
        larger = f"{peak / previous_peak:.1f}" if previous_peak else ""
        print(
            f"| {epochs:,} | {size(length)} | {seconds:.2f} s | {slower} | {size(peak)} "
            f"| {larger} | {page_bytes / 1e6:.1f} MB |"
        )
        previous_seconds = seconds
        previous_peak = peak


if __name__ == "__main__":
    main([int(given) for given in sys.argv[1:]] or [1_000, 10_000, 100_000])
