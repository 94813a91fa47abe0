"""An ignore comment on a line that costs 80% of the run."""

import time

import pytest

from tests.integration.kit_time import blamed, sampled, silent


def ignores_its_code():
    time.sleep(0.1)  # utilcallbacks: ignore[host-code]


def ignores_all():
    time.sleep(0.1)  # utilcallbacks: ignore


def ignores_another_code():
    time.sleep(0.1)  # utilcallbacks: ignore[throttled]


def ignores_a_typo():
    time.sleep(0.1)  # utilcallbacks: ignore[host-coed]


@pytest.mark.parametrize("work", [ignores_its_code, ignores_all])
def test_a_comment_silences_host_code(torch, work):
    silent(torch.fit(lambda: torch.launch(0.02) or work(), 25))


@pytest.mark.parametrize("work", [ignores_another_code, ignores_a_typo])
def test_a_comment_drops_only_its_own_codes(torch, work):
    report = torch.fit(lambda: torch.launch(0.02) or work(), 25)
    assert blamed(report, "host-code").cost == sampled(0.8)


def test_an_unknown_code_is_pointed_out_once(torch, caplog):
    torch.fit(lambda: torch.launch(0.02) or ignores_a_typo(), 25, epochs=2)
    (line,) = [line for line in caplog.records if "unknown code" in line.message]
    assert line.levelname == "WARNING"
    assert f"test_ignore_comments.py:{ignores_a_typo.__code__.co_firstlineno + 1}" in line.message
    assert "'host-coed'" in line.message
    assert "Did you mean 'host-code'?" in line.message
