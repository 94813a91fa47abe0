"""The file in which a spawned fit leaves its report."""

import pytest

from utilcallbacks.integrations.lightning.spawn import ReportFile


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return ReportFile()


def test_a_report_that_was_read_stays_the_same_object_without_its_file(file, tmp_path):
    assert file.read() is None
    file.write(["first"])
    report = file.read()
    assert report == ["first"] and file.read() is report
    (written,) = tmp_path.iterdir()
    written.unlink()
    assert file.read() is report


def test_a_later_report_replaces_it_until_it_is_discarded(file, tmp_path):
    file.write(["first"])
    file.read()
    file.write(["second"])
    assert file.read() == ["second"]
    file.discard()
    assert file.read() is None and not list(tmp_path.iterdir())
