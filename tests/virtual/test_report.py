"""A run depends on nothing but its script: not on chance, nor on who reads its report."""

import pytest

from tests.integration.kit import find, warnings
from tests.virtual.fake_torch import Loader, fake_torch


@pytest.fixture
def play(tmp_path, caplog):
    """A function that plays a fit with two faults, and returns its record, log and warnings."""

    def play(after_step):
        def step():
            torch.launch(0.01)
            torch.cpu_op(0.03)
            after_step(torch)

        caplog.clear()
        with fake_torch() as torch:
            report = torch.fit(step, Loader(30, 0.03), epochs=2, output_dir=tmp_path)
        with open(report.path) as file:
            _start, *entries = file  # it has the run's random id
        return entries, caplog.messages, sorted(warnings(report))

    return play


def test_the_same_fit_gives_the_same_record_and_log(play):
    entries, log, found = first = play(lambda torch: None)
    assert found == ["cpu-op/cpu-inputs", "input-bound/no-workers"]
    assert any('"stacks"' in entry for entry in entries)
    assert "verdict" in log[-1]
    assert play(lambda torch: None) == first


def test_reading_the_report_mid_fit_changes_nothing(play):
    reports = []
    unread = play(lambda torch: None)
    assert play(lambda torch: reports.append(torch.monitor.report())) == unread
    assert warnings(reports[0]) == []
    assert len(warnings(reports[-1])) == 2


def test_a_rule_that_fails_during_a_read_is_not_turned_off(play):
    def fail(*_):
        raise RuntimeError("injected")

    def read(torch):
        if torch.step == 10:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("utilcallbacks.rules.diagnose.op_groups", fail)
                reports.append(torch.monitor.report())

    reports = []
    unread = play(lambda torch: None)
    assert play(read) == unread
    assert "injected" in find(reports[0], "monitor-degraded").message
