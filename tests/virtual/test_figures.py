"""Figures that have to agree with each other, and with the truth."""

import re
import time

import pytest

from tests.virtual.fake_torch import Loader
from utilcallbacks.outputs.layout import WIDTH
from utilcallbacks.reports.comparison import compare
from utilcallbacks.reports.html import page


def test_the_verdicts_busy_figure_is_the_mean_of_the_epochs(torch):
    def step():
        if torch.step == 0:
            torch.compile("torch-compile", 5)
        torch.launch(0.09)

    report = torch.fit(step, Loader(50, 0.1), epochs=2)
    first, second = (epoch.metrics["gpu/util_pct"] for epoch in report.epochs)
    figures = re.search(r"busy (\d+)% of 15.0 s, and (\d+)% leaving out", report.verdict.summary)
    assert int(figures[1]) == round((10 * first + 5 * second) / 15) == pytest.approx(60, abs=1)
    assert int(figures[2]) == 90


def test_a_comparison_counts_the_work_that_is_still_queued(torch):
    before = torch.fit(lambda: torch.launch(0.1), Loader(40, 0.15))
    torch.gpu.synchronize()
    after = torch.fit(lambda: torch.launch(0.1), Loader(40))
    assert compare(before, after).figures["wall_step_ms"].after == pytest.approx(100)
    assert compare(before, after).slowdown_pct == pytest.approx(-33.33, abs=0.01)


def test_a_step_that_was_not_timed_has_no_figure(torch, caplog):
    report = torch.fit(lambda: torch.compile("xla", 1), 1)
    assert report.epochs[0].metrics["gpu/step_ms"] is None
    assert "/step" not in caplog.text


def test_epochs_of_one_step_are_timed_on_the_device(torch):
    def wait():
        time.sleep(0.5)

    report = torch.fit(lambda: torch.launch(0.2), 1, epochs=20, after_epoch=wait)
    known = [ms for epoch in report.epochs if (ms := epoch.metrics["gpu/step_ms"]) is not None]
    assert len(known) > 10
    assert known == pytest.approx([200] * len(known))


def test_every_line_fits_a_terminal(torch, caplog):
    def step():
        torch.launch(0.01)
        torch.cpu_op(0.05)

    report = torch.fit(step, Loader(60, 0.05), epochs=2, name="a run with rather a long name")
    lines = "\n".join([*(f"utilcallbacks: {text}" for text in caplog.messages), str(report)])
    assert "2. [" in lines
    assert max(map(len, lines.split("\n"))) <= WIDTH


def test_a_report_taken_mid_fit_stays_as_it_was(torch):
    def step():
        torch.launch(0.05)
        if torch.step == 40:
            report = torch.monitor.report()
            taken.append((report, page(report)))

    taken = []
    torch.fit(step, Loader(100, 0.1))
    ((report, html),) = taken
    assert page(report) == html
