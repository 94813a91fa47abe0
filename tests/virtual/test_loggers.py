"""When the framework's loggers get interim rows, findings and the verdict."""

import time

import pytest

from tests.virtual.fake_torch import Loader
from utilcallbacks.monitor.loggers import Loggers


class Recording(Loggers):
    def __init__(self, torch):
        self._torch = torch
        self.times = []
        self.rows = []
        self.texts = []

    def log_metrics(self, metrics):
        self.times.append(self._torch.clock.elapsed)
        self.rows.append(metrics)

    def log_text(self, key, text):
        self.texts.append((key, self._torch.step, text))


def fit(torch, step, train, **options):
    loggers = torch.loggers = Recording(torch)

    def attached_step():
        if torch.step == 0:
            torch.monitor.send_to(loggers)
        step()

    torch.fit(attached_step, train, **options)
    return loggers


def test_the_first_row_comes_soon_and_the_rest_at_the_interval(torch):
    loggers = fit(torch, lambda: torch.launch(0.5), Loader(650, 1))
    assert loggers.times == pytest.approx([20, 320, 620], abs=3)


def test_a_row_covers_the_time_since_the_last(torch):
    def step():
        torch.launch(0.09 if torch.step < 100 else 0.03)

    loggers = fit(torch, step, Loader(250, 0.1), report_interval=10)
    assert [row["gpu/util_pct"] for row in loggers.rows] == pytest.approx([90, 30], abs=3)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_fit_that_is_cut_short_leaves_a_last_row(torch, error):
    def step():
        if torch.step == 50:
            raise error
        torch.launch(0.05)

    with pytest.raises(error):
        fit(torch, step, Loader(100, 0.1))
    (row,) = torch.loggers.rows
    assert row["gpu/util_pct"] == pytest.approx(50, abs=3)
    assert row["gpu/step_ms"] == pytest.approx(100)
    assert torch.loggers.texts[-1][0] == "verdict"


def test_a_warning_is_sent_mid_fit_and_again_at_the_end(torch):
    texts = fit(torch, lambda: torch.launch(0.025), Loader(200, 0.1)).texts
    assert [(key, step < 40) for key, step, _ in texts] == [
        ("findings", True),
        ("findings", False),
        ("verdict", False),
    ]
    assert all("[input-bound]" in text for _, _, text in texts)


def test_with_no_metrics_nothing_is_sent(torch):
    loggers = fit(torch, lambda: time.sleep(1), 30, metrics="none")
    assert loggers.rows == loggers.texts == []
