"""Text that is not valid UTF-8, as Python gives it for such a path."""

import logging
import os

from msgspec.structs import replace

from tests.unit.reports.records import SVD, fit
from utilcallbacks import load
from utilcallbacks.distributed.messages import pack, unpack
from utilcallbacks.distributed.single_process import SingleProcess
from utilcallbacks.monitor.loggers import LoggerQueue
from utilcallbacks.monitor.options import Options
from utilcallbacks.monitor.recorder import Recorder
from utilcallbacks.monitor.reporter import LiveReporter
from utilcallbacks.outputs.console import Console
from utilcallbacks.outputs.layout import plain
from utilcallbacks.outputs.run_log import Logged
from utilcallbacks.records.events import Stall
from utilcallbacks.records.findings import Finding
from utilcallbacks.records.job import RankInfo
from utilcallbacks.reports.html import page
from utilcallbacks.reports.notebook import fragment
from utilcallbacks.runtime.guard import Guard
from utilcallbacks.runtime.sites import Sources

ODD = os.fsdecode(b"caf\xe9")
SHOWN = "caf\ufffd"


def test_the_record_the_log_and_the_page_go_on(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    site = replace(SVD, file=f"/{ODD}/{ODD}.py", function=ODD)
    start, *entries, end = fit(cpu_op=site, layer=ODD, card=ODD, host=ODD)
    guard = Guard()
    recorder = Recorder(start, guard)
    reporter = LiveReporter(
        recorder=recorder,
        sources=Sources(),
        console=Console(),
        logged=Logged(),
        loggers=LoggerQueue(enabled=True),
        options=Options(),
        job=SingleProcess(),
        guard=guard,
    )
    guard.on_failure = reporter.log_failure
    recorder.open(tmp_path / ODD)
    guard.fail("a part", OSError(ODD))
    for entry in (*entries, end):
        recorder.add(entry)
    report = reporter.close()
    assert guard.off == {"a part"}
    assert load(tmp_path / ODD) == report
    assert (report.outcome, len(report.epochs)) == ("finished", 3)
    assert (report.findings[0].file, report.findings[0].layer) == (f"/{SHOWN}/{SHOWN}.py", SHOWN)
    for shown in (caplog.text, page(report), fragment(report)):
        assert f"{SHOWN}.py:41".encode() in shown.encode()


def test_a_ranks_messages_go_on():
    stall = Stall(1.0, 2, "step", replace(SVD, file=ODD))
    assert unpack(pack(stall), Stall) == replace(stall, site=replace(SVD, file=SHOWN))
    notes = RankInfo(findings=(Finding(code="cpu-op", severity="info", message=ODD, ranks=[1]),))
    assert unpack(pack(notes), RankInfo).findings[0].message == SHOWN


def test_a_line_of_the_log_can_be_written_to_any_utf_8_file():
    assert plain(ODD) == "caf\\udce9"
