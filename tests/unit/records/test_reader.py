"""Records as people pass them around: what loads, and what each refusal expected."""

import bz2
import gzip
import io
import json
import lzma
import os
import threading
import zipfile
from pathlib import Path

import pytest

from tests.unit.reports.records import SVD, encoded, fit, save, start
from utilcallbacks import RecordError, load
from utilcallbacks.analysis.run import Run
from utilcallbacks.records.events import Degraded
from utilcallbacks.records.reader import MAX_FILE_BYTES, read_entries, read_start
from utilcallbacks.reports.loading import attempt_for, read_run

WHOLE = encoded(fit(cpu_op=SVD, input_ms=20))
TEXT = WHOLE.decode()
LINES = WHOLE.splitlines(keepends=True)


def with_line(line: bytes) -> bytes:
    """The record, with `line` as its fourth."""
    return b"".join([*LINES[:3], line, b"\n", *LINES[3:]])


def nested(depth: int) -> bytes:
    return b'{"type":"settings","later":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def zipped(content: bytes) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        writer.writestr(zipfile.ZipInfo("run.jsonl"), content)
    return archive.getvalue()


SAME = {
    "bom": b"\xef\xbb\xbf" + WHOLE,
    "crlf": WHOLE.replace(b"\n", b"\r\n"),
    "cr": WHOLE.replace(b"\n", b"\r"),
    "crlf twice": WHOLE.replace(b"\n", b"\r\r\n"),
    "blank lines": b"\n \n" + WHOLE.replace(b"\n", b"\n\t\n") + b"\n\n",
    "no last newline": WHOLE.rstrip(),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{TEXT}".encode("utf-16-be"),
    "utf-16 with no mark": TEXT.encode("utf-16-le"),
    "utf-16 big-endian with no mark": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "zeros after a power cut": WHOLE + bytes(4096),
    "ctrl-z from copy": WHOLE + b"\x1a",
    "rewritten": "\n".join(json.dumps(json.loads(x), sort_keys=True) for x in LINES).encode(),
    "a later release's field": WHOLE.replace(b'"type":"epoch"', b'"type":"epoch","new":[{"a":1}]'),
    "a later release's nested field": with_line(nested(32)),
    "brackets and digits in text": with_line(
        json.dumps({"type": "settings", "x": '\\"' + "[" * 99 + "9" * 99 + "\\"}).encode()
    ),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_record_saved_another_way_gives_the_same_report(tmp_path, content):
    report = load(save(tmp_path / "other.jsonl", content))
    assert report == load(save(tmp_path / "plain.jsonl", WHOLE))
    assert {finding.code for finding in report.findings} == {"input-bound", "cpu-op"}
    assert SVD.file in {finding.file for finding in report.findings}


@pytest.mark.parametrize("name", ["my runs/é ü 日本.jsonl", "a[1]*?/#%20.jsonl", "-x/~y.jsonl"])
def test_any_path_loads_as_a_file_and_as_a_folder(tmp_path, name):
    file = save(tmp_path / name, WHOLE)
    assert load(str(file)).path == load(file.parent).path == file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("after", [b"", b"\n"], ids=["as cut", "then saved by an editor"])
def test_a_last_line_cut_at_any_byte_is_left_out(tmp_path, encoding, after):
    whole = encoded([*fit(epochs=2, outcome=None), Degraded('é "{日本\\', "}]")]).decode()
    first = len(whole[: whole.rindex("\n", 0, -1) + 1].encode(encoding))
    last = len(whole[:-2].encode(encoding))
    for length in range(first, last + 1):
        ending = after if encoding == "utf-8" else b""
        run = read_run(save(tmp_path / "cut.jsonl", whole.encode(encoding)[:length] + ending))
        assert (len(run.epochs), run.degraded, run.end) == (2, [], None)


def test_a_last_line_cut_within_any_kind_of_value_is_left_out(tmp_path):
    last = rb'{"type":"epoch","new":[true,false,null,"\u00e9"],"epoch":9,"end_s":-1.5e-07,"metrics"'
    for length in range(1, len(last)):
        file = save(tmp_path / "cut.jsonl", LINES[0] + last[:length])
        assert list(read_entries(file)) == [(1, start())]


def test_a_record_can_come_through_a_pipe(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=(WHOLE,), daemon=True).start()
    assert len(load(pipe).epochs) == 3


REFUSED = {
    "empty": (b"", "is empty"),
    "blank": (b"\xef\xbb\xbf\r\n\r\n", "is empty"),
    "foreign": (b'{"prompt": "hi", "version": 7}\n' * 3, "not a utilcallbacks record"),
    "foreign start": (b'{"type":"start","format":"x","version":1}\n', "not a utilcallbacks record"),
    "array": (b"[1, 2]\n", "not a utilcallbacks record"),
    "csv": (b"epoch,loss\n0,1.5\n", "not a utilcallbacks record.*no record's header"),
    "binary": (bytes(range(255, 0, -1)) * 9, "not a utilcallbacks record.*not UTF-8 text"),
    "headless": (b"".join(LINES[1:]), "not a utilcallbacks record"),
    "indented": (json.dumps(json.loads(LINES[0]), indent=2).encode(), "a JSON document"),
    "slurped": (json.dumps([json.loads(line) for line in LINES]).encode(), "a JSON document"),
    "version as text": (WHOLE.replace(b'"version":1', b'"version":"1"'), r"damaged.*\$.version"),
    "gzip": (gzip.compress(WHOLE), "compressed.*unpack"),
    "zip": (zipped(WHOLE), "compressed.*unpack"),
    "bzip2": (bz2.compress(WHOLE), "compressed.*unpack"),
    "xz": (lzma.compress(WHOLE), "compressed.*unpack"),
    "newer": (WHOLE.replace(b'"version":1', b'"version":2'), "newer format, version 2"),
    "newer, in another shape": (
        b'{"kind":["header"],"version":"3.1","run_id":5,"format":"utilcallbacks"}\n\x00\x01',
        "newer format, version 3.1.*Upgrade utilcallbacks",
    ),
    "version 0": (WHOLE.replace(b'"version":1', b'"version":0'), "line 1: damaged"),
    "cut in its first line": (LINES[0][:70], "line 1: damaged .it is cut short"),
    "garbage in the middle": (with_line(b"<<<<<<< HEAD"), "line 4: damaged"),
    "cut in the middle": (with_line(LINES[3][:20]), "line 4: damaged .it is cut short"),
    "zeros in the middle": (with_line(bytes(512)), "line 4: damaged"),
    "garbage at the end": (WHOLE + b"done", f"line {len(LINES) + 1}: damaged"),
    "garbage in the last line": (WHOLE + b'{"type":"end",,', "damaged .JSON is malformed"),
    "a wrong type at the end": (WHOLE + b'{"type":"end","end_s":"x"}', r"damaged.*\$.end_s"),
    "an unknown entry": (with_line(b'{"type":"wimdow"}'), "line 4: damaged.*wimdow"),
    "a later release's entry": (
        encoded([start()]).replace(b'"package_version":"', b'"package_version":"99.')
        + b'{"type":"novel"}\n',
        "the release that wrote it, utilcallbacks 99",
    ),
    "another encoding": (TEXT.encode("cp1252"), "line 5: not UTF-8"),
    "two records": (WHOLE + WHOLE, f"line {len(LINES) + 1}: a second record"),
    "two records with marks": (SAME["bom"] * 2, "a second record"),
    "too deep": (with_line(nested(1_000_000)), "line 4: nested deeper"),
    "too deep at once": (b"[" * 1_000_000, "nested deeper"),
    "too deep and open": (WHOLE + b'{"a":' * 1_000_000, "nested deeper"),
    "a huge exponent": (WHOLE.replace(b'"steps":100', b'"traced_s":1E+300'), "limit of 20 digits"),
    "a long integer": (WHOLE.replace(b'"steps":100', b'"steps":-' + b"9" * 21), "20 digits"),
    "a huge integer": (WHOLE.replace(b'"steps":100', b'"steps":' + b"9" * 5000), "20 digits"),
    "not a number": (WHOLE.replace(b'"steps":100', b'"traced_s":NaN'), "line 6: damaged"),
    "an absurd epoch": (WHOLE.replace(b'"epoch":1', b'"epoch":' + b"9" * 19), "impossible"),
    "an absurd rank": (encoded([start(rank=2, world_size=2)]), "impossible.*rank 2 of 2"),
    "an absurd job": (encoded([start(world_size=10**12)]), "limit is 1,048,576 ranks"),
    "escape codes": (with_line(b'{"type":"\\u001b[2J' + b"x" * 9999 + b'"}'), "line 4: damaged"),
}


@pytest.mark.parametrize(("content", "expected"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_file_and_the_cause_in_one_line(tmp_path, content, expected):
    file = save(tmp_path / "their run.jsonl", content)
    with pytest.raises(RecordError, match=expected) as raised:
        load(file)
    message = str(raised.value)
    assert str(file) in message
    assert message.isprintable()
    assert len(message) < len(str(file)) + 300


@pytest.mark.parametrize(
    ("length", "expected"),
    [(2**30, "line 4: longer than the limit of 16"), (MAX_FILE_BYTES + 1, "limit is 16")],
)
def test_a_file_past_a_limit_of_size_is_not_read_through(tmp_path, length, expected):
    file = save(tmp_path / "sparse.jsonl", b"".join(LINES[:3]))
    os.truncate(file, length)
    with pytest.raises(RecordError, match=expected):
        load(file)


def test_a_missing_path_is_both_kinds_of_error(tmp_path):
    for kind in (RecordError, FileNotFoundError):
        with pytest.raises(kind, match="nothing here does not exist"):
            load(tmp_path / "nothing here")


def test_the_start_is_read_without_the_rest(tmp_path):
    assert read_start(save(tmp_path / "run.jsonl", with_line(b"damage"))) == start()


def test_values_that_break_a_rule_name_the_file_unless_the_rule_failed_in_the_fit_too():
    run = Run(start())
    attempt = attempt_for(Path("run.jsonl"), run)
    with pytest.raises(RecordError, match=r"run\.jsonl holds values that a rule cannot use"):
        attempt("a rule", divmod, 1, 0)
    run.add(Degraded("a rule", "ZeroDivisionError"))
    assert attempt("a rule", divmod, 1, 0) is None
