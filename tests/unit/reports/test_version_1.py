"""Every release opens a version 1 record.

version-1.jsonl is the first epoch of a Lightning fit on the simulated GPU, with its folder's name
changed. It is never written again: if a change to the entry types fails here, the change is wrong.
"""

import json
from pathlib import Path

import msgspec

from utilcallbacks import load
from utilcallbacks.records.reader import read_entries

RECORD = Path(__file__).with_name("version-1.jsonl")


def assert_kept(written, read):
    if isinstance(read, msgspec.Struct) and isinstance(written, dict):
        for name in written.keys() - {"type"}:
            assert_kept(written[name], getattr(read, name))
    elif isinstance(written, list):
        items = msgspec.structs.astuple(read) if isinstance(read, msgspec.Struct) else read
        assert len(items) >= len(written)
        for pair in zip(written, items, strict=False):
            assert_kept(*pair)
    else:
        assert written == read


def test_no_field_is_lost():
    lines = RECORD.read_text("utf-8").splitlines()
    for line, (_, entry) in zip(lines, read_entries(RECORD), strict=True):
        assert_kept(json.loads(line), entry)


def test_its_faults_are_still_found():
    report = load(RECORD)
    warned = {(f.code, f.line) for f in report.findings if f.severity == "warning"}
    assert {code for code, _ in warned} == {"cpu-op", "input-bound"}
    assert ("cpu-op", 39) in warned
    assert report.verdict.ran_on == "mixed"
    assert len(report.epochs) == 1
