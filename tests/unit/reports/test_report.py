"""A `RunReport` is a snapshot."""

import pickle

from tests.unit.reports.records import fit
from utilcallbacks.analysis.run import Run
from utilcallbacks.reports.conclude import conclude
from utilcallbacks.rules.core.parts import directly


def run_of(entries):
    start, *rest = entries
    run = Run(start)
    for entry in rest:
        run.add(entry)
    return run


def test_a_report_stays_as_it_was_while_the_run_goes_on():
    *so_far, window, epoch, end = fit(epochs=3)
    run = run_of(so_far)
    report = conclude(run, [], [], directly, None)
    for entry in (window, epoch, end):
        run.add(entry)
    assert (report.outcome, len(report.epochs), report.time.steady_s) == ("unfinished", 2, 4)


def test_reading_a_report_leaves_the_run_as_it_was():
    run = run_of(fit(input_ms=20))
    before = pickle.dumps(run)
    report = conclude(run, [], [], directly, None)
    for show in (str, repr, type(report).to_dict, type(report)._repr_html_):
        assert show(report)
    assert pickle.dumps(run) == before
