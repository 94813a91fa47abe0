"""`tox -e gpu`: what it says with no GPU, and that its summary loses and leaks nothing."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.diagnosis.cases import CASES
from benchmarks.overhead.parts import PARTS as OVERHEAD_PARTS
from tests.integration.kit import wait_until
from tools.gpu_check import __main__ as check
from tools.gpu_check import parts
from tools.gpu_check.driver import Driver
from tools.gpu_check.install import TORCH_FOR_CUDA_12, TORCH_FOR_CUDA_13, torch_version
from tools.gpu_check.parts import Part, Result
from tools.gpu_check.summary import summary

MACHINE = {"GPU": "1 x NVIDIA T4", "Commit": "abc1234"}
SCENARIOS = """
import os, pytest
pytestmark = pytest.mark.gpu
@pytest.fixture
def breaks_afterwards():
    yield
    raise RuntimeError
def test_passes(): pass
def test_fails(): assert False, "a secret"
def test_fails_in_teardown(breaks_afterwards): pass
def test_is_skipped(): pytest.skip(f"needs {__file__}")
def test_crashes(): os.kill(os.getpid(), 9)
def test_is_not_reached(): pass
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Makes a part that runs this source."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def make(name, source, limit_s=60):
        (tmp_path / f"{name}.py").write_text(source)
        return Part(name, [name], limit_s)

    return make


@pytest.fixture
def run_check(tmp_path, monkeypatch, capsys):
    """Runs the check with these parts, and returns its exit status and what it printed."""
    monkeypatch.setattr(check.machine, "describe", lambda: MACHINE)
    monkeypatch.setattr(check, "ROOT", tmp_path)
    monkeypatch.setattr(check, "FOLDER", tmp_path / "logs")
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_timeout")

    def run(*chosen):
        monkeypatch.setattr(check, "PARTS", chosen)
        return check.main(), capsys.readouterr().out

    return run


@pytest.mark.parametrize("module", ["tools.gpu_check", "tools.gpu_check.install"])
def test_with_no_gpu_it_fails_and_says_so_before_it_needs_any_package(module, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-S", "-m", module]
    done = subprocess.run(command, cwd=parts.ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("No GPU can be used, so nothing was run: ")


@pytest.mark.parametrize(
    ("cuda", "capability", "expected"),
    [
        ((13, 0), (7, 5), TORCH_FOR_CUDA_13),
        ((12, 4), (8, 0), TORCH_FOR_CUDA_12),
        ((13, 0), (7, 0), TORCH_FOR_CUDA_12),
    ],
)
def test_torch_suits_the_driver_and_the_gpu(cuda, capability, expected):
    assert torch_version(Driver(cuda, capability)) == expected


def test_a_pass_is_printed_and_saved(script, run_check, tmp_path):
    status, text = run_check(script("bench", "print('| step | +1% |')"))
    assert status == 0
    assert text.startswith("## utilcallbacks on a GPU: passed\n\n- GPU: 1 x NVIDIA T4\n")
    assert "### bench\n\n| step | +1% |\n" in text
    assert (tmp_path / "logs/summary.md").read_text().strip() == text.strip()


def test_a_failure_and_a_time_out_lose_no_other_part(script, run_check):
    status, text = run_check(
        script("broken", "print('| first | +1% |'); raise OSError('a secret')"),
        script("slow", "import time; time.sleep(600)", limit_s=0.1),
        script("sound", "print('| last | +2% |')"),
    )
    assert status == 1
    assert text.startswith("## utilcallbacks on a GPU: FAILED")
    assert "| broken | failed, with exit status 1 |" in text and "| first | +1% |" in text
    assert "| slow | stopped at its limit" in text
    assert "| sound | passed |" in text and "| last | +2% |" in text
    assert "secret" not in text


def test_a_part_that_gets_no_time_is_a_failure(script, run_check, monkeypatch):
    monkeypatch.setattr(check, "TIME_LIMIT_S", 0)
    status, text = run_check(script("late", ""))
    assert status == 1
    assert "| late | did not run: no time was left |" in text


def test_an_interrupt_keeps_the_earlier_parts(script, run_check, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    interrupt = "import os, signal, time; os.kill(os.getppid(), signal.SIGINT); time.sleep(60)"
    status, text = run_check(script("first", ""), script("second", interrupt), script("third", ""))
    assert status == 1
    assert re.findall(r"\| (\w+) \| \d+ s", text) == ["passed", "interrupted", "interrupted"]


def test_no_process_outlives_its_part(script, tmp_path):
    part = script("parent", "import subprocess; print(subprocess.Popen(['sleep', '600']).pid)")
    child = int(parts.run(part, 60, tmp_path).tables)

    def has_ended():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


def test_scenarios_that_crash_are_counted_and_named_with_no_path(run_check, tmp_path):
    (tmp_path / "test_it.py").write_text(SCENARIOS)
    (tmp_path / "test_unreadable.py").write_text("import no_such_module")
    status, text = run_check(Part("Scenarios", parts.scenarios(str(tmp_path)), 60))
    assert status == 1
    assert "1 passed, 3 failed, 1 skipped, 1 did not run." in text
    assert re.findall(r"- Failed: `.*?(\w+)(?:\.py)?`", text) == [
        "test_unreadable",
        "test_fails",
        "test_fails_in_teardown",
    ]
    assert re.search(r"- Ended in `.*test_it.py::test_crashes`", text)
    assert "- Skipped 1: needs (path)" in text
    assert "secret" not in text and str(tmp_path) not in text


def test_scenarios_that_are_all_skipped_are_no_pass(run_check, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n@pytest.mark.gpu\ndef test(): pytest.skip()"
    )
    status, text = run_check(Part("Scenarios", parts.scenarios(str(tmp_path)), 60))
    assert status == 1
    assert "| Scenarios | failed: every test was skipped |" in text


@pytest.mark.parametrize("simulated", [False, True])
def test_the_stand_in_is_called_simulated(simulated):
    text = summary(MACHINE, [Result("Scenarios", None)], 90, simulated)
    assert ("simulated GPU" in text.splitlines()[0]) is simulated
    assert ("not on a physical GPU" in text) is simulated
    assert "- Time taken: 1.5 min" in text


def test_each_part_names_things_that_exist():
    for module, *arguments in (part.command for part in parts.PARTS):
        names = [argument for argument in arguments if not argument.startswith("-")]
        if module == "benchmarks.overhead":
            assert set(names) <= set(OVERHEAD_PARTS)
        elif module == "benchmarks.diagnosis":
            (pattern,) = names
            cases = [case for case in CASES if re.search(pattern, case.name)]
            assert len(cases) == pattern.count("|") + 1
        else:
            folders = [Path(parts.ROOT, name) for name in names if "/" in name]
            assert folders and all(folder.is_dir() for folder in folders)
