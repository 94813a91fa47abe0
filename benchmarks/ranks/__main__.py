"""Rank 0's work at the end of an epoch, for jobs of several sizes.

    python -m benchmarks.ranks [RANKS ...]

The ranks are synthetic. The store is a real TCPStore on loopback, served by this process as it is
by rank 0. Every rank's findings are new in every epoch, which is the worst case. Rank 0 fetches
and decodes all of it, merges the metrics, runs the job's rules and makes the report.
"""

import sys
import time
import tracemalloc
from statistics import median

import torch

from utilcallbacks.distributed.epoch_exchange import EpochMetricsExchange
from utilcallbacks.distributed.job import Job, Store
from utilcallbacks.distributed.leader import Leader
from utilcallbacks.distributed.messages import Outbox
from utilcallbacks.distributed.store_client import StoreClient
from utilcallbacks.distributed.store_keys import StoreKeys
from utilcallbacks.distributed.torch.store import TorchStore
from utilcallbacks.reports.conclude import conclude
from utilcallbacks.rules.core.parts import directly

from .synthetic import SLOW_RANK, messages, run_of_rank_0

MAX_S = 1.0
MAX_BYTES = 50e6
MAX_SENT_BYTES = 4000
REPEATS = 5


class Loopback(Job):
    def __init__(self, world_size: int) -> None:
        self.rank = 0
        self.world_size = world_size
        self._store = TorchStore(torch.distributed.TCPStore("127.0.0.1", 0, is_master=True))

    def connect(self) -> Store:
        return self._store


def post_all(job: Loopback) -> int:
    """Returns the most bytes that a rank sent."""
    most = 0
    for rank in range(1, job.world_size):
        packed = Outbox().post(*messages(rank, epoch=1))
        StoreKeys(job.connect(), rank).send(packed)
        most = max(most, sum(map(len, packed.values())))
    return most


def merge(job: Loopback) -> float:
    """Returns the seconds that it took."""
    run = run_of_rank_0(job.world_size)
    (notes, _, figures) = messages(0, epoch=1)
    began = time.perf_counter()
    client = StoreClient(job, sys.exit)
    client.start()
    exchange = EpochMetricsExchange(client, job.world_size, per_rank=True)
    leader = Leader(client, run)
    combined = exchange.lead(exchange.next_epoch(figures.metrics))
    logged = leader.findings_to_log(list(notes.findings), now=True)
    report = conclude(run, list(notes.findings), leader.other_ranks(), directly, None)
    seconds = time.perf_counter() - began
    client.stop()
    assert combined.coverage == f"{job.world_size:,} ranks"
    assert (logged[0].code, logged[0].ranks) == (report.verdict.bottleneck, [SLOW_RANK])
    return seconds


def measure(world_size: int) -> tuple[float, int, int]:
    """Median seconds, Python's peak bytes in a further run, and the most bytes sent by a rank."""
    times = []
    for _ in range(REPEATS):
        sent = post_all(job := Loopback(world_size))
        times.append(merge(job))
    post_all(job := Loopback(world_size))
    tracemalloc.start()
    merge(job)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return median(times), peak, sent


def main() -> int:
    sizes = [int(size) for size in sys.argv[1:]] or [64, 256, 1024, 4096]
    if min(sizes) <= SLOW_RANK:
        sys.exit(f"A job here has more than {SLOW_RANK} ranks.")
    print("| Ranks | Time on rank 0 | For each rank | Memory on rank 0 | Sent by a rank |")
    print("|---:|---:|---:|---:|---:|")
    missed = False
    for size in sizes:
        seconds, peak, sent = measure(size)
        print(
            f"| {size:,} | {seconds * 1e3:.0f} ms | {seconds / size * 1e6:.0f} µs "
            f"| {peak / 1e6:.1f} MB | {sent:,} B |"
        )
        missed |= sent > MAX_SENT_BYTES or (size <= 1024 and (seconds > MAX_S or peak > MAX_BYTES))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
