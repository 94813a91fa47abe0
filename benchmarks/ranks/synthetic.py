"""The messages of made-up ranks: all metrics, several findings each, and one straggler."""

import random

from utilcallbacks.analysis.run import Run
from utilcallbacks.outputs.metrics import Stretch, core_metrics, extra_metrics
from utilcallbacks.records.events import FORMAT, FORMAT_VERSION, Start
from utilcallbacks.records.findings import Finding
from utilcallbacks.records.job import MetricsMessage, RankInfo, RankMetrics, RankStatus

SLOW_RANK = 5
FINDINGS = 6


def run_of_rank_0(world_size: int) -> Run:
    start = Start(
        FORMAT,
        FORMAT_VERSION,
        "0",
        "run",
        0,
        "lightning",
        "torch",
        job="job",
        world_size=world_size,
    )
    return Run(start)


def messages(rank: int, epoch: int) -> tuple[RankInfo, RankStatus, MetricsMessage]:
    """No two ranks have the same numbers or texts."""
    noise = random.Random(rank * 1000 + epoch)
    run = run_of_rank_0(2)
    keys = core_metrics(run, Stretch(), {}) | extra_metrics(run, Stretch(), {}, 1, None)
    findings = tuple(_finding(number, noise) for number in range(FINDINGS))
    card = f"{noise.getrandbits(128):032x}"
    notes = RankInfo(
        f"node-{rank // 8}", f"cuda:{rank % 8}", (card,), "H100", 32, findings=findings
    )
    held = (0.02 if rank == SLOW_RANK else 0.4) + noise.random() / 100
    standing = RankMetrics(
        1000 * epoch,
        60.0 * epoch,
        True,
        100.0,
        97.0,
        *(90 + noise.random() for _ in range(4)),
        held,
        held,
        {"input": 0.38} if rank == SLOW_RANK else {},
    )
    metrics = {key: round(100 * noise.random(), 6) for key in keys}
    return notes, RankStatus(standing), MetricsMessage((epoch, 0), metrics)


def _finding(number: int, noise: random.Random) -> Finding:
    name = f"{noise.getrandbits(160):040x}"
    return Finding(
        code="cpu-op",
        cause="cpu-inputs",
        severity="warning",
        message=f"op_{name} runs on the CPU in every step, with 1.2 MiB copied down and back.",
        advice="Drop .cpu(), or whatever moves its inputs there, so that it runs on the GPU.",
        file=f"/home/someone/project/models/part_{number}.py",
        line=40 + number,
        source=f"result = torch.linalg.op_{name[::-1]}(hidden.cpu())",
        layer=f"Net.blocks.{number}",
        cost=round(noise.random() / 20, 4),
    )
