"""The round trip and the loader, on generated records. The seed is fixed."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.unit.reports.records import SVD, encoded, fit, save, start
from tests.unit.reports.strategies import edited, values
from utilcallbacks import RecordError, load
from utilcallbacks.records.entries import AnyEntry
from utilcallbacks.records.events import Start
from utilcallbacks.records.reader import read_entries
from utilcallbacks.records.writer import RecordWriter
from utilcallbacks.reports.comparison import compare
from utilcallbacks.reports.html.timeline import timeline
from utilcallbacks.reports.notebook import fragment

KINDS = [kind for kind in get_args(AnyEntry) if kind is not Start]
ENTRIES = st.one_of(*map(values, KINDS))
RUN = list(fit(cpu_op=SVD, input_ms=20, checkpoint_s=1))
WHOLE = encoded(RUN)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@contextmanager
def saved(content):
    with tempfile.TemporaryDirectory() as folder:
        yield save(Path(folder) / "run.jsonl", content)


def loads_or_is_refused(content):
    with saved(content) as file:
        shows_or_is_refused(file)


def shows_or_is_refused(path):
    """Any other exception fails the test, from loading or from showing what was loaded."""
    try:
        report = load(path)
    except RecordError as error:
        assert str(path) in str(error)
        return
    json.dumps([report.to_dict(), timeline(report.run)], allow_nan=False)
    assert "verdict" in str(report)
    assert fragment(report).endswith("</div>")
    assert not compare(report, report).new


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@seeded(10)
@given(st.data())
def test_what_is_written_is_read_back(kind, data):
    first = start(run_id="a", host=data.draw(values(str | None)), engine=data.draw(values(str)))
    written = [first, *data.draw(st.lists(values(kind), min_size=1, max_size=2))]
    with tempfile.TemporaryDirectory() as folder:
        writer = RecordWriter(Path(folder), first)
        for entry in written:
            writer.write(entry)
        writer.close()
        assert [entry for _, entry in read_entries(writer.path)] == written


@seeded(40)
@given(
    st.lists(ENTRIES, max_size=3),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \r\n\t\r\n"]),
)
def test_encodings_and_line_endings_change_nothing(rest, encoding, ending):
    text = encoded([start(), *rest]).decode().replace("\n", ending)
    with saved(text.encode(encoding)) as file:
        assert [entry for _, entry in read_entries(file)] == [start(), *rest]


@seeded(40)
@given(st.integers(WHOLE.index(b"\n"), len(WHOLE)))
def test_a_record_cut_anywhere_gives_its_whole_lines(length):
    whole_lines = WHOLE[: length + 1].count(b"\n")
    with saved(WHOLE[:length]) as cut, saved(RUN[:whole_lines]) as clean:
        assert load(cut) == load(clean)


@seeded(100)
@given(st.integers(0, len(WHOLE)), st.integers(0, 40), st.binary(max_size=8))
def test_damage_never_escapes_as_another_error(at, removed, inserted):
    loads_or_is_refused(WHOLE[:at] + inserted + WHOLE[at + removed :])


@seeded(100)
@given(edited(RUN))
def test_absurd_values_never_escape_as_another_error(absurd):
    loads_or_is_refused(absurd)


@seeded(40)
@given(st.data(), st.lists(ENTRIES, max_size=3), st.integers(0, 1))
def test_nor_from_one_rank_of_a_job(data, extra, odd):
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(2):
            record = list(fit(job="j", rank=rank, world_size=3, input_ms=20 * rank, epochs=2))
            content = data.draw(edited(record)) + extra if rank == odd else record
            save(Path(folder) / f"{rank}.jsonl", content)
        shows_or_is_refused(Path(folder))


@seeded(40)
@given(st.lists(ENTRIES, max_size=5), st.integers(1, len(RUN)))
def test_nor_do_any_entries_in_any_order(extra, at):
    loads_or_is_refused([*RUN[:at], *extra])
