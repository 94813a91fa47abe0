"""`report.memory`, and the marks on figures that are bounds."""

from pathlib import Path

import pytest
from msgspec.structs import astuple, replace

from tests.unit.rules.builder import (
    GIB,
    ON_CPU,
    ON_GPU,
    TENSORFLOW,
    gpu,
    record_of,
    report_of,
    run_of,
    training,
)
from utilcallbacks import load
from utilcallbacks.analysis.memory import memory_split
from utilcallbacks.cli.main import main
from utilcallbacks.records.events import Epoch
from utilcallbacks.records.gpus import GpuUse
from utilcallbacks.records.ops import Trace
from utilcallbacks.records.placement import Allocator, Held, PeakBounds
from utilcallbacks.reports.html import page

MODEL = replace(ON_GPU, held=Held(GIB, GIB // 2, GIB))
TRACE = Trace("train", gpu_ops=9)


def peaking(measured=4, ceiling=4, fit=4, used=6, **state):
    """A window on the GPU of 10 GiB, with a pool of 5. Sizes are in GiB."""
    low, high = int(measured * GIB), int(ceiling * GIB)
    return training(
        allocator=Allocator(GIB, **{"reserved_bytes": 5 * GIB} | state),
        peak_bytes=low,
        peak_bounds=PeakBounds(int(fit * GIB), high, low, high),
        cards=(GpuUse("cuda:0", used_bytes=used and int(used * GIB)),),
    )


def split(*entries, placement=MODEL, **options):
    found = memory_split(run_of(gpu(), *entries, placement=placement, **options))
    *mib, is_bound, _ = astuple(found)
    return [None if value is None else round(value / 1024, 2) for value in mib], is_bound


@pytest.mark.parametrize(
    ("found", "gib", "is_bound"),
    [
        (split(peaking()), [1, 0.5, 1, 1.5, 5], False),
        (split(peaking(limit_bytes=6 * GIB)), [1, 0.5, 1, 1.5, 2], False),
        (split(peaking(used=9)), [1, 0.5, 1, 1.5, 2], False),
        (split(peaking(used=None)), [1, 0.5, 1, 1.5, None], False),
        (split(peaking(), task="validate"), [1, 0, 1, 2, 5], False),
        (split(peaking(3.9), **TENSORFLOW), [1, 0.5, 1, 1.5, 5], False),
        (split(peaking(ceiling=8, fit=8), TRACE), [1, 0.5, 1, 1.5, 5], True),
        (split(peaking(ceiling=8, fit=8), TRACE, **TENSORFLOW), [1, 0.5, 1, None, None], None),
        (split(training(), placement=ON_CPU), [None] * 5, None),
    ],
    ids=[
        "exact",
        "a-cap",
        "other-processes",
        "no-driver",
        "nothing-is-trained",
        "a-reading-confirms-the-counter",
        "a-workspace",
        "a-workspace-or-a-graphs-own-peak",
        "on-the-cpu",
    ],
)
def test_the_split(found, gib, is_bound):
    assert found == (gib, is_bound)


@pytest.mark.parametrize(("gradient_bytes", "expected"), [(GIB // 2, True), (GIB // 20, False)])
def test_activations_are_a_bound_beside_large_gradients(gradient_bytes, expected):
    placement = replace(ON_GPU, held=Held(GIB, gradient_bytes, GIB))
    found = memory_split(run_of(gpu(), peaking(), placement=placement))
    assert (found.is_bound, found.activations_is_bound) == (False, expected)


def test_a_record_without_the_evidence_gives_nulls():
    report = load(Path(__file__).with_name("version-1.jsonl"))
    assert set(report.to_dict()["memory"].values()) == {None}
    assert "memory:" not in str(report)


@pytest.mark.parametrize(("used", "expected"), [(7.5, 7 * GIB), (0.6, None)])
def test_a_pool_that_is_not_told_is_its_limit_only_if_the_driver_shows_it(used, expected):
    window = peaking(used=used, reserved_bytes=None, limit_bytes=7 * GIB, preallocates=True)
    assert run_of(gpu(), window, **TENSORFLOW).reserved_bytes == expected


def test_every_view_has_the_split_and_the_marks(tmp_path, capsys):
    entries = (
        peaking(ceiling=8),
        replace(TRACE, not_counted="compiled code"),
        Epoch(0, 10, {"gpu/mem_peak_mib": 4096}),
    )
    report = report_of(tmp_path, record_of(gpu(), *entries, placement=MODEL))
    main(["report", str(tmp_path)])
    html = page(report)
    for view in (capsys.readouterr().out, report._repr_html_(), html):
        for words in (
            "at least 4.0 GiB",
            "at least 1.5 GiB",
            "at most 5.0 GiB",
            "100% (compiled code not",
        ):
            assert words in view
    assert "<td>at least 4.0 GiB</td>" in html
    assert "memory: weights 1.0 GiB, gradients 512.0 MiB, optimizer 1.0 GiB" in str(report)
    assert report.to_dict()["peak_is_lower_bound"]


def test_one_ranks_marks_are_the_jobs(tmp_path):
    hidden = peaking(ceiling=8), replace(TRACE, not_counted="graph replays")
    report = report_of(tmp_path, record_of(gpu(), peaking(), TRACE), record_of(gpu(), *hidden))
    assert [rank.peak_is_lower_bound for rank in report.ranks] == [False, True]
    assert (report.peak_is_lower_bound, report.ops_not_counted) == (True, "graph replays")
