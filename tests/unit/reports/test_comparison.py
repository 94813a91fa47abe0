"""Which findings of two runs are the same one."""

import pytest
from msgspec.structs import replace

from tests.unit.reports.records import start
from utilcallbacks import Finding, RunReport, Verdict
from utilcallbacks.analysis.run import Run
from utilcallbacks.reports.comparison import compare

SVD = Finding(
    code="cpu-op",
    cause="cpu-inputs",
    severity="warning",
    message="",
    file="/ci/1/model.py",
    line=41,
    source="svd(h.cpu())",
    layer="head",
    op="svd",
)
OTHER = replace(SVD, line=60, source="eig(x.cpu())", layer="tail", op="eig")


def counts(before, after):
    reports = [RunReport(Run(start()), f, Verdict("gpu", None, "")) for f in (before, after)]
    result = compare(*reports)
    return len(result.gone), len(result.new), len(result.kept)


@pytest.mark.parametrize(
    "change",
    [
        {"line": 50, "file": "C:\\ci\\2\\model.py"},
        {"file": "/ci/1/fixed.py", "layer": "top"},
        {"line": 44, "source": "svd(hidden.cpu())"},
        {"cost": 0.01, "severity": "info", "message": "reworded"},
    ],
)
def test_an_edit_elsewhere_does_not_make_a_finding_new(change):
    assert counts([SVD], [replace(SVD, **change)]) == (0, 0, 1)


def test_another_cause_or_place_is_another_finding():
    assert counts([SVD], [replace(SVD, cause="no-gpu-kernel")]) == (1, 1, 0)
    assert counts([SVD], [OTHER]) == (1, 1, 0)
    assert counts([SVD], [replace(OTHER, line=SVD.line)]) == (1, 1, 0)


def test_one_of_two_alike_can_be_gone():
    assert counts([SVD, replace(SVD, line=70)], [SVD]) == (1, 0, 1)


def test_a_slow_loader_is_the_same_finding_whichever_line_is_hottest():
    slow = replace(SVD, code="input-bound", cause="no-workers", layer=None, op=None)
    assert counts([slow], [replace(slow, line=7, source="decode(image)")]) == (0, 0, 1)


def test_two_slow_callbacks_are_two_findings():
    slow = Finding(code="loop-overhead", cause="callback", severity="warning", message="", op="A")
    assert counts([slow], [replace(slow, op="B")]) == (1, 1, 0)
