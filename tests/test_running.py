"""How the tests themselves run: none is left out in silence, and no failure passes for a pass."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests import run
from tests.beds import ROOT, SEPARATE_BEDS, TESTS, TIMING, bed_of

FRAMEWORKS = {"torch", "lightning", "keras", "tensorflow", "jax"}


def test_beds_that_need_another_process_are_skipped_with_their_command_and_not_imported():
    source = f"import sys, pytest; pytest.main(); print({FRAMEWORKS} & set(sys.modules))"
    beds = run.relative(SEPARATE_BEDS)
    by_name = "tests/integration/cpu/test_not_used.py::test_it_can_be_ignored"
    arguments = ["tests/test_running.py::test_no_folder_is_a_top_level_package", *beds, by_name]
    command = [sys.executable, "-c", source, "-q", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    files = [file for bed in SEPARATE_BEDS for file in bed.rglob("test_*.py")]
    assert f"1 passed, {len(files)} skipped" in done.stdout
    commands = {bed: f"\npytest {bed} " for bed in beds}
    if find_spec("tf_keras") is None:
        commands["tests/integration/keras_2"] = "\ntox -e keras2 "
    assert [command for command in commands.values() if command not in done.stdout] == []
    assert done.stdout.endswith("set()\n")


def test_no_folder_is_a_top_level_package():
    """With an `__init__.py`, pytest would import a folder named `lightning` as `lightning`."""
    packages = {file.parent for file in TESTS.rglob("__init__.py")}
    assert {folder for folder in packages if folder.parent not in packages} == {TESTS}


def test_every_real_time_test_is_in_a_bed_and_so_runs_alone():
    assert [file for file in TIMING.rglob("test_*.py") if bed_of(file) is None] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def test(): pass", True),
        ("def test(): assert False", False),
        ("import os\ndef test(): os.kill(os.getpid(), 9)", False),
        ("", False),
    ],
    ids=["a pass", "a failure", "a crash", "no tests"],
)
def test_the_runner_passes_only_a_pass(tmp_path, monkeypatch, source, expected):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_it.py").write_text(source)
    assert run.passes([str(tmp_path)]) is expected
