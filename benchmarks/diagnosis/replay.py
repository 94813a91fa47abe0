"""Keeps the benchmark's runs in an archive, beside a listing of their findings.

The replay tests diagnose the archived runs again and compare the result with the listing.
"""

import io
import json
import sys
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import utilcallbacks
from utilcallbacks.records.findings import Finding

from . import score
from .runs import LOG, TIMING

ARCHIVE = "runs.tar.xz"
LISTING = "expected.txt"
_REPOSITORY = Path(__file__).parents[2]


def unpack(folder: Path, root: Path) -> None:
    """Extracts the archive in `folder` to `root`, where each run gets a folder of its own."""
    with tarfile.open(folder / ARCHIVE) as archive:
        archive.extractall(root, filter="data")


def save(results: Sequence[score.Result], root: Path, folder: Path) -> None:
    """Writes the archive and the listing of the runs of `results`, which are in `root`."""
    entries = listing(results, root)
    with tarfile.open(folder / ARCHIVE, "w:xz") as archive:
        for run in entries:
            (record,) = (root / run).glob("*.jsonl")
            _add(archive, f"{run}/record.jsonl", _anonymized(record.read_text()))
            for name in (LOG, TIMING):
                _add(archive, f"{run}/{name}", (root / run / name).read_text())
    blocks = ("\n    ".join([run, *lines]) for run, lines in entries.items())
    (folder / LISTING).write_text("\n\n".join(blocks) + "\n")


def listing(results: Sequence[score.Result], root: Path) -> dict[str, list[str]]:
    """The lines that describe each run, by its name: its verdict, findings and known misses."""
    misses = _misses(results, root)
    entries = {}
    for run in sorted({setup.name for result in results for setup in result.case.setups}):
        report = utilcallbacks.load(root / run)
        verdict = report.verdict
        entries[run] = [
            f"verdict  {verdict.ran_on}, bottleneck {verdict.bottleneck or 'none'}",
            *map(_row, report.findings),
            *(f"KNOWN MISS: {miss}" for miss in misses[run]),
        ]
    return entries


def read_listing(folder: Path) -> dict[str, list[str]]:
    """The `listing` that was saved in `folder`."""
    blocks = (block.splitlines() for block in (folder / LISTING).read_text().split("\n\n"))
    return {run: [line.strip() for line in lines] for run, *lines in blocks}


def _row(finding: Finding) -> str:
    cost = "-" if finding.cost is None else f"{finding.cost:.4f}"
    place = f"{Path(finding.file).name}:{finding.line}" if finding.file else ""
    row = f"{finding.severity:8} {score.name(finding):36} {cost:7} {place:26}"
    return f"{row} {finding.source or ''}".rstrip()


def _misses(results: Sequence[score.Result], root: Path) -> dict[str, list[str]]:
    """Where the findings disagree with what was measured, by the run's name."""
    misses = defaultdict(list)
    for result in results:
        run = result.case.setup().name
        if result.costs and not result.top_is_right:
            misses[run].append("wrong top cause")
        for cost in result.costs:
            if not cost.is_close:
                misses[run].append(f"fixing {cost.finding} gave back {cost.measured:.2f}")
    for setup, warnings in score.healthy_runs(results, root).items():
        if warnings:
            misses[setup.name].append(f"false alarm of {', '.join(warnings)}")
    return misses


def _anonymized(record: str) -> str:
    """The record without this machine's paths, and with a fixed id and start time."""
    header, _, rest = record.partition("\n")
    start = json.loads(header) | {"run_id": "00000000", "started_at": 0}
    return f"{json.dumps(start)}\n{_without_paths(rest)}"


def _without_paths(text: str) -> str:
    return text.replace(f'"{sys.prefix}/', '"/venv/').replace(f'"{_REPOSITORY}/', '"/repo/')


def _add(archive: tarfile.TarFile, name: str, text: str) -> None:
    """Adds a file with no owner or date, so that the same runs give the same archive."""
    content = text.encode()
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))
