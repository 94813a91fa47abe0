import io
import logging

from tests.integration.kit import run_script
from utilcallbacks import Finding, Verdict
from utilcallbacks.outputs import text
from utilcallbacks.outputs.console import Console
from utilcallbacks.outputs.run_log import RunLog

SAY = "from utilcallbacks.outputs.console import Console; Console().log('hello')"


def test_it_shows_once_with_or_without_a_logging_set_up(tmp_path):
    for set_up in ("pass", "import logging; logging.basicConfig()"):
        assert run_script(tmp_path, f"{set_up}; {SAY}").stderr.count("utilcallbacks: hello") == 1


def test_a_level_that_the_user_set_first_holds(tmp_path):
    quiet = "import logging; logging.getLogger('utilcallbacks').setLevel('ERROR')"
    assert run_script(tmp_path, f"{quiet}; {SAY}").stderr == ""


def test_users_text_cannot_drive_the_terminal():
    finding = Finding(code="cpu-op", severity="warning", message="m", layer="a\x1b[2J\nb")
    assert text.warning(finding) == r"WARNING [cpu-op] a\x1b[2J\nb: m"


def test_short_epochs_are_thinned_but_the_last_one_shows(caplog):
    log = RunLog(Console(), verbose=True)
    for epoch in range(50):
        log.log_epoch(f"epoch {epoch}")
    log.log_verdict(Verdict("gpu", None, "fine"), [])
    assert [line.split()[-1] for line in caplog.messages] == [*map(str, range(10)), "49", "fine"]


def test_a_tqdm_bar_is_cleared_and_drawn_again(monkeypatch):
    from tqdm import tqdm

    screen = io.StringIO()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(logging.getLogger("utilcallbacks"), "propagate", False)
    with tqdm(total=3, desc="bar", file=screen):
        Console().log("hello")
    first, second = screen.getvalue().split("\n")[:2]
    assert first.split("\r")[-1] == "utilcallbacks: hello"
    assert "bar" in second
