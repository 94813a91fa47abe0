"""The page, as a browser shows it, and the notebook's fragment."""

import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from tests.unit.reports.records import SVD, fit, save, start
from utilcallbacks import RunReport, load
from utilcallbacks.analysis.run import Run
from utilcallbacks.records.base import Site
from utilcallbacks.records.events import Epoch
from utilcallbacks.records.findings import RankReport
from utilcallbacks.records.placement import LayerBytes, Placement, Stray
from utilcallbacks.records.timing import Moment, Window
from utilcallbacks.reports.html import page
from utilcallbacks.reports.html.timeline import timeline

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
MARKUP = """</script></pre><!--<b id="made">{{ 7 * 7 }}</b> &amp; "><img src=x> '"""


class Document(HTMLParser):
    """A parsed page: its elements, and the text that a reader sees."""

    def __init__(self, source):
        super().__init__()
        self.elements = []
        self.text = ""
        self._hidden = False
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        self._hidden = tag in ("script", "style")

    def handle_data(self, data):
        self.text += "" if self._hidden else f"{data}\n"

    def handle_endtag(self, tag):
        self._hidden = False

    def attributes(self, name):
        return [attrs[name] for _, attrs in self.elements if name in attrs]


@pytest.fixture
def marked_up(tmp_path):
    """A job in which every name that a user can choose is markup."""
    entries = list(fit(cpu_op=Site(MARKUP, 7, "f", MARKUP), layer=MARKUP, card=MARKUP, input_ms=20))
    layers = (LayerBytes(MARKUP, 9, 1),)
    strays = (Stray("weight", MARKUP, 1, 1),)
    entries[2] = Placement(9, 1, 10, strays=strays, layers=layers)
    entries[-2] = Epoch(2, 12, {MARKUP: 1.0})
    report = load(save(tmp_path / "<i id=made>.jsonl", entries))
    report.ranks = [
        RankReport(rank=0, host=MARKUP, devices=MARKUP, util_pct=50),
        RankReport(rank=1, missing=True),
    ]
    return report


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_a_browser_draws_the_page_offline_and_users_text_stays_text(marked_up, tmp_path):
    file = tmp_path / "page.html"
    file.write_text(page(marked_up), "utf-8")
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--enable-logging=stderr",
        "--dump-dom",
    ]
    done = subprocess.run(
        [BROWSER, *options, file.as_uri()], capture_output=True, encoding="utf-8", timeout=120
    )
    shown = Document(done.stdout)
    assert "CONSOLE" not in done.stderr  # where a script's error or a blocked request would be
    assert sum("trace scatter" in name for name in shown.attributes("class")) == 5
    assert {"epoch 0", "whole card", "GPU busy"} <= set(shown.attributes("data-unformatted"))
    assert "made" not in shown.attributes("id")
    assert not shown.attributes("src")
    assert shown.text.count(MARKUP) >= 6


def test_the_verdict_comes_first_and_then_the_evidence(tmp_path):
    report = load(save(tmp_path / "run.jsonl", fit(cpu_op=SVD, input_ms=20)))
    shown = Document(page(report))
    expected = [
        report.verdict.summary[1:],
        "input-bound",
        "model.py:41",
        SVD.text,
        "Utilization and memory",
        "Where the time went",
        "Placement by layer",
        "90.0 MiB",
    ]
    places = [shown.text.index(words) for words in expected]
    assert places == sorted(places)
    assert "ranks" not in shown.attributes("id")
    assert not shown.attributes("src")
    assert shown.attributes("href") == ["data:,"]


@pytest.mark.parametrize("render", [page, RunReport._repr_html_])
def test_each_rank_has_a_row_and_markup_is_escaped(marked_up, render):
    shown = Document(render(marked_up))
    assert "Nothing is known of rank 1." in shown.text
    assert f"0\n{MARKUP}\n{MARKUP}\n50%\nn/a\n" in shown.text
    assert "1\nmissing\n" in shown.text
    assert "made" not in shown.attributes("id")


def test_the_chart_is_valid_for_plotly_and_holds_no_text_of_the_record(marked_up):
    from plotly.graph_objects import Figure

    chart = timeline(marked_up.run)
    assert [trace.name for trace in Figure(chart).data][:2] == ["GPU busy", "in use"]
    assert "made" not in json.dumps(chart)
    assert [label["x"] for label in chart["layout"]["annotations"]] == [0, 4, 8]


def test_a_missing_reading_is_a_gap_and_not_zero():
    run = Run(start())
    moments = [Moment(at, util, None, None) for at, util in enumerate([80, None, 60])]
    run.add(Window(3, 3, moments=tuple(moments)))
    assert [trace["y"] for trace in timeline(run)["data"]] == [[80, None, 60]]


def test_a_run_killed_at_once_still_has_a_page(tmp_path):
    report = load(save(tmp_path / "caf\udce9.jsonl", [start()]))
    shown = Document(page(report).encode().decode())
    assert "still going, or was killed" in shown.text
    assert "Nothing was measured" in shown.text


def test_a_week_of_100_000_epochs_on_many_ranks_stays_under_10_mb(tmp_path):
    report = load(save(tmp_path / "run.jsonl", fit(epochs=0, cpu_op=SVD, outcome=None)))
    keys = [f"gpu/{name}" for name in ("util_pct", "step_ms", "mem_peak_mib", "mem_reserved_mib")]
    for epoch in range(100_000):
        end_s = (epoch + 1) * 6.048
        noise = epoch * 7919 % 1000 / 10.3
        report.run.add(Epoch(epoch, end_s, dict.fromkeys(keys, noise)))
        if epoch % 10 == 0:
            spike = 30720 if epoch == 54_320 else noise
            report.run.chart.add(Moment(end_s, noise, spike, spike))
    report = RunReport(report.run, report.findings, report.verdict)
    report.ranks = [RankReport(rank=n, host=f"node-{n}", util_pct=9) for n in range(20_000)]
    whole = page(report)
    assert len(whole.encode()) < 10_000_000
    assert "99,800 more epochs" in whole
    chart = timeline(report.run)
    assert max(chart["data"][1]["y"]) == 30  # GiB: thinning keeps a peak
    assert chart["layout"]["annotations"][-1]["text"] == "95,000"


def test_a_notebook_needs_no_extra_and_the_page_says_how_to_get_it(tmp_path):
    script = """if True:
        import sys, utilcallbacks
        assert not {"jinja2", "plotly", "rich"} & set(sys.modules)
        sys.modules.update(jinja2=None, plotly=None)
        report = utilcallbacks.load(sys.argv[1])
        print(ascii(report._repr_html_()))
        from utilcallbacks.reports.html import page
        page(report)
    """
    file = save(tmp_path / "run.jsonl", fit(cpu_op=SVD))
    done = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True)
    assert SVD.text in done.stdout
    assert "<script" not in done.stdout
    assert "pip install plotly jinja2" in done.stderr.splitlines()[-1]
