"""The ledger: all of the GPU's idle time, by place."""

import pytest
from msgspec.structs import replace

from tests.unit.rules.builder import (
    ON_CPU,
    TENSORFLOW,
    line,
    phase,
    record_of,
    report_of,
    sample,
    traced,
    training,
    window,
    work,
)
from utilcallbacks.records.events import End
from utilcallbacks.records.gpus import GpuUse
from utilcallbacks.records.job import Waits
from utilcallbacks.records.ops import Sync, Trace
from utilcallbacks.records.setup import Compile
from utilcallbacks.reports import html


def steady(*parts, **fields):
    return training(*parts, **{"queue_seen": True} | fields)


@pytest.fixture
def report(tmp_path):
    """Makes the report of one window, whose GPU was idle through all that is set apart from it."""

    def make(measured, *entries, warm_up_s=0, **start):
        apart_s = sum(c.seconds for c in measured.compiles) + measured.traced_s + warm_up_s
        whole_s = measured.seconds + apart_s
        windows = [
            replace(window(0, phase("step", warm_up_s), steps=3), warm_up=True),
            replace(measured, cards=(GpuUse("cuda:0", whole_s, measured.busy_s),)),
        ]
        return report_of(tmp_path, record_of(*entries, windows, End(whole_s, "finished"), **start))

    return make


def entries(report):
    return {entry.where: (pytest.approx(entry.share), entry.code) for entry in report.idle}


def test_each_place_has_its_share_of_the_whole_run(report):
    measured = steady(
        phase("checkpoint", 2, waits=10, name="ModelCheckpoint.on_train_epoch_end"),
        sample("code", 4, line(41)),
        sample("launch", 1, inside="optimizer"),
        idle_s=8,
        compiles=(Compile("torch-compile", 6),),
        traced_s=1,
    )
    found = report(measured, warm_up_s=3)
    assert entries(found) == {
        "compiling": (0.3, None),
        "train.py:41": (0.2, "host-code"),
        "warm-up": (0.15, None),
        "ModelCheckpoint": (0.1, "loop-overhead"),
        "the monitor's tracing": (0.05, None),
        "the optimizer": (0.05, None),
        "unexplained": (0.05, None),
    }
    assert "idle 90%: compiling 30%, train.py:41 20%, warm-up 15%" in str(found)
    assert "unexplained 5%" in str(found)
    assert found.to_dict()["idle"][0] == {"where": "compiling", "share": 0.3, "code": None}


def test_a_pause_that_is_no_finding_is_listed(report):
    found = report(steady(phase("callback", 3, waits=1, name="Upload.on_train_epoch_end")))
    assert found.findings == []
    assert entries(found) == {"Upload (once)": (0.3, None)}
    assert "idle 30%: Upload (once) 30%" in str(found)
    assert "Upload (once)" in found._repr_html_()
    assert "Upload (once)" in html.page(found)


@pytest.mark.parametrize(("idle_s", "is_shown"), [(1.5, True), (1.4, False)])
def test_the_verdict_shows_it_from_15_percent(report, idle_s, is_shown):
    found = report(steady(idle_s=idle_s))
    assert entries(found) == {"unexplained": (idle_s / 10, None)}
    assert ("unexplained" in str(found)) == is_shown


def test_a_sync_has_the_launches_that_it_exposes(report):
    measured = steady(sample("sync", 2, line(7)), sample("launch", 3, line(9)))
    assert entries(report(measured, traced(work("host-sync/scalar-read")))) == {
        "train.py:7": (0.2, "host-sync"),
        "launching kernels": (0.1, None),
    }


def test_and_the_loader_that_it_exposes(report):
    measured = steady(sample("sync", 5, line(7)), phase("input", 3, waits=100))
    found = report(measured, traced(work("host-sync/scalar-read")))
    assert entries(found) == {"train.py:7": (0.3, "host-sync")}


def test_a_pause_in_one_step_is_marked(report):
    found = report(steady(sample("code", 4, line(11), visits=1)))
    assert entries(found) == {"train.py:11 (once)": (0.4, None)}


def test_joint_syncs_have_the_launches_that_they_expose(report):
    read = Sync("scalar-read", line(7), (line(7),), by_user=True, after_backward=True)
    syncs = (Sync("scalar-read", inside="grad-scaler"), read)
    measured = steady(sample("sync", 5, inside="grad-scaler"), sample("launch", 3, line(2)))
    found = report(measured, traced(work("host-sync/scalar-read"), syncs=syncs))
    assert entries(found) == {"GradScaler": (0.3, "host-sync")}


@pytest.mark.parametrize(("ops", "where"), [(300, "launching kernels"), (100, "unexplained")])
def test_a_graphs_launches_account_for_what_so_many_can_take(report, ops, where):
    measured = window(8, phase("step", 10), stacks=(sample("framework", 10, inside="graph"),))
    found = report(measured, Trace("train", gpu_ops=ops, launches=()), **TENSORFLOW)
    assert entries(found) == {where: (0.2, None)}


def test_an_ignored_finding_keeps_its_place(report):
    found = report(steady(phase("input", 4, waits=100)), ignore=("input-bound",))
    assert entries(found) == {"waiting for input": (0.4, None)}


def test_the_driver_has_the_last_word(report):
    measured = training(phase("input", 6, waits=100), phase("logging", 2, waits=9), idle_s=2)
    found = report(measured, **TENSORFLOW)
    assert [entry.share for entry in found.idle] == [0.15, 0.05]


def test_time_inside_a_graph_is_not_taken_for_launching(report):
    in_graph = sample("framework", 9, inside="graph")
    measured = window(7, phase("step", 10), stacks=(in_graph, sample("framework", 1)))
    assert entries(report(measured, **TENSORFLOW)) == {
        "unexplained": (0.2, None),
        "launching kernels": (0.1, None),
    }


def test_there_is_none_without_a_gpu_or_its_readings(report, tmp_path):
    assert report(steady(phase("input", 4, waits=100)), placement=ON_CPU).idle == []
    assert report_of(tmp_path, record_of(steady(measured_s=0))).idle == []


def test_a_places_name_stays_text(report):
    found = report(steady(phase("callback", 3, waits=1, name="<b>\x1b[2J.on_train_end")))
    assert "\x1b" not in str(found)
    assert "&lt;b&gt;" in found._repr_html_()
    assert "&lt;b&gt;" in html.page(found)


@pytest.mark.parametrize(
    ("idle_s", "expected"),
    [
        (8, {"waiting for other ranks": 0.7, "launching kernels": 0.1}),
        (2, {"launching kernels": 0.2}),
    ],
    ids=["the GPU idles in a collective", "it spins"],
)
def test_the_wait_for_other_ranks_is_not_taken_for_launches(report, idle_s, expected):
    found = report(steady(sample("launch", idle_s), idle_s=idle_s), Waits(held={"step": 7}))
    assert {entry.where: entry.share for entry in found.idle} == pytest.approx(expected)
