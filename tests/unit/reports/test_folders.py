"""Which records a folder stands for."""

import os

import pytest

from tests.unit.reports.records import encoded, fit, save, start
from utilcallbacks import RecordError
from utilcallbacks.reports.folders import newest_job

NEWER_FORMAT = b'{"format":"utilcallbacks","version":2}\n'


def rank(folder, name, number, job="j", at=200.0):
    return save(folder / name, [start(job=job, rank=number, world_size=3, started_at=at)])


def test_a_file_stands_for_itself(tmp_path):
    rank(tmp_path, "a.jsonl", 0)
    file = rank(tmp_path, "b.anything", 1)
    assert newest_job(file) == [file]


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSONL", "a.jsonl.txt", "a.jsonl (1)"])
def test_the_newest_is_told_by_its_start_and_not_by_name_or_date(tmp_path, name):
    newest = save(tmp_path / name, [start(started_at=200)])
    os.utime(newest, (1, 1))
    save(tmp_path / "z.jsonl", [start(started_at=100)])
    assert newest_job(tmp_path) == [newest]


def test_a_job_is_one_record_a_rank_in_order(tmp_path):
    save(tmp_path / "lone.jsonl", [start(started_at=150)])
    rank(tmp_path, "old.jsonl", 1, job="earlier", at=100)
    last = rank(tmp_path, "a.jsonl", 2, at=201)
    first = rank(tmp_path, "b.jsonl", 0)
    assert newest_job(tmp_path) == [first, last]


def test_of_two_copies_the_longer_is_taken(tmp_path):
    longer = save(tmp_path / "a.jsonl", fit(job="j", world_size=2))
    save(tmp_path / "b.jsonl", fit(job="j", world_size=2, epochs=1))
    assert newest_job(tmp_path) == [longer]


def test_what_is_not_a_record_is_passed_over(tmp_path):
    record = save(tmp_path / "run.jsonl", fit())
    os.utime(record, (1, 1))
    save(tmp_path / "empty.jsonl", b"")
    save(tmp_path / "metrics.jsonl", b'{"loss": 1}\n')
    save(tmp_path / "._run.jsonl", b"\0\5\x16\7\xff")
    os.truncate(save(tmp_path / "one long line.jsonl", b"["), 2**25)
    os.truncate(save(tmp_path / "corpus.jsonl", b'{"text": "a"}\n'), 2**35)
    (tmp_path / "folder.jsonl").mkdir()
    (tmp_path / "dangling.jsonl").symlink_to("gone")
    os.mkfifo(tmp_path / "pipe.jsonl")
    assert newest_job(tmp_path) == [record]


def test_subfolders_are_searched_only_until_records_are_found(tmp_path):
    nodes = [rank(tmp_path / "logs" / f"node{n}", "run.jsonl", n) for n in (0, 1)]
    save(tmp_path / "metrics.jsonl", b"{}\n")
    save(tmp_path / ".ipynb_checkpoints" / "run.jsonl", fit())
    (tmp_path / "loop").symlink_to(tmp_path)
    assert newest_job(tmp_path) == nodes
    own = save(tmp_path / "own.jsonl", [start(started_at=1)])
    assert newest_job(tmp_path) == [own]


@pytest.mark.parametrize("content", [NEWER_FORMAT, encoded([start()])[:60]])
def test_an_older_run_never_passes_for_a_newer_one_that_cannot_be_read(tmp_path, content):
    good = save(tmp_path / "good.jsonl", fit())
    bad = save(tmp_path / "bad.jsonl", content)
    os.utime(bad, (1, 1))
    assert newest_job(tmp_path) == [good]
    os.utime(good, (0, 0))
    with pytest.raises(RecordError, match=r"bad\.jsonl"):
        newest_job(tmp_path)


def test_a_folder_without_records_says_what_it_has(tmp_path):
    with pytest.raises(RecordError, match=r"holds no utilcallbacks record.*output_dir"):
        newest_job(tmp_path)
    save(tmp_path / "run.jsonl", b"")
    with pytest.raises(RecordError, match=r"run\.jsonl is empty"):
        newest_job(tmp_path)
