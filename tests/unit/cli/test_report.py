"""`utilcallbacks report`."""

import json
import os
import sys

import pytest

from tests.unit.reports.records import SVD, encoded, fit, save
from utilcallbacks import load
from utilcallbacks.cli.main import main
from utilcallbacks.records.base import Site


@pytest.fixture
def record(tmp_path):
    return save(tmp_path / "my runs" / "run.jsonl", fit(cpu_op=SVD, input_ms=20))


def test_it_prints_the_verdict_first_and_then_each_finding(record, capsys):
    assert main(["report", str(record.parent)]) == 0
    out = capsys.readouterr().out
    assert out.startswith(f"verdict: {load(record).verdict.summary}\n")
    for words in ("[input-bound] no-workers", "model.py:41 (head)", SVD.text, "40.0 ms", "4.0 GiB"):
        assert words in out


def test_json_is_all_that_goes_to_stdout_even_with_a_page(record, tmp_path, capsys):
    target = tmp_path / "new" / "page.html"
    for _ in range(2):  # an earlier page is replaced
        assert main(["report", str(record), "--json", "--html", str(target)]) == 0
        assert json.loads(capsys.readouterr().out) == load(record).to_dict()
    assert "zoë" in target.read_text("utf-8")


def test_a_killed_run_is_reported_as_far_as_it_got(tmp_path, capsys):
    file = save(tmp_path / "run.jsonl", encoded(fit(input_ms=20, outcome=None))[:-30])
    assert main(["report", str(file)]) == 0
    out = capsys.readouterr().out
    assert all(words in out for words in ("still going, or was killed", "2 epochs", "input-bound"))


def test_a_record_cannot_drive_the_terminal(tmp_path, capsys):
    odd = "[bold]x\x1b[2J"
    file = save(tmp_path / "run.jsonl", fit(cpu_op=Site(odd, 1, "", odd), layer=odd, card=odd))
    main(["report", str(file)])
    out = capsys.readouterr().out
    assert "\x1b[2J" not in out
    assert "[bold]x\\x1b[2J" in out


@pytest.mark.parametrize("how", ["itself", "symlink", "hard link", "renamed", "empty", "newer"])
def test_a_page_never_overwrites_a_record(record, tmp_path, capsys, how):
    target = tmp_path / "page.html"
    match how:
        case "itself":
            target = record
        case "symlink":
            target.symlink_to(record)
        case "hard link":
            os.link(record, target)
        case "renamed":
            save(target, fit())
        case "empty":
            target = save(tmp_path / "starting.jsonl", b"")
        case "newer":
            save(target, b'{"format":"utilcallbacks","version":2}\n')
    before = target.read_bytes()
    assert main(["report", str(record), "--html", str(target)]) == 2
    assert "never overwritten" in capsys.readouterr().err
    assert target.read_bytes() == before


def test_each_failure_is_one_line_that_names_its_cause(record, tmp_path, capsys, monkeypatch):
    def error(*arguments):
        assert main(["report", *map(str, arguments)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "gone does not exist" in error(tmp_path / "gone")
    assert "empty.jsonl is empty" in error(save(tmp_path / "empty.jsonl", b""))
    assert f"cannot write {tmp_path}" in error(record, "--html", tmp_path)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "pip install plotly jinja2" in error(record, "--html", tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()


def test_a_job_has_a_row_for_each_rank_and_names_those_of_a_finding(tmp_path, capsys):
    for rank, fault in ((0, None), (2, SVD)):
        record = fit(job="j", rank=rank, world_size=3, host=f"node{rank}", cpu_op=fault)
        save(tmp_path / f"{rank}.jsonl", record)
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "job.html")]) == 0
    out = capsys.readouterr().out
    rows = [line.split() for line in out.splitlines()[-3:]]
    assert [row[:2] for row in rows] == [["0", "node0"], ["1", "missing"], ["2", "node2"]]
    page = (tmp_path / "job.html").read_text("utf-8")
    assert "model.py:41 (head) on rank 2" in out
    assert '<tr class="flagged"><td>2</td>' in page
