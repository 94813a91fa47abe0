"""The overhead benchmark runs and does its arithmetic right. Its figures are not checked."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from benchmarks.overhead.pairs import format_added, format_step
from benchmarks.overhead.parts import DEFAULT, ON_REQUEST
from tests.beds import ROOT
from tests.integration.kit import run_script

NEEDS = {"keras": "tensorflow", "transformers": "transformers", "keras-jax": "jax"}
# Between them, they run each framework, and what the parts share: turns, swapped roles and ranks.
QUICK = ("idle", "two-ranks", "keras", "transformers")


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks.overhead", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "part",
    [
        pytest.param(part, marks=() if part in QUICK else pytest.mark.slow)
        for part in DEFAULT | ON_REQUEST
    ],
)
def test_a_part_prints_rows_and_nothing_else(part):
    if not find_spec(NEEDS.get(part, "lightning")):
        pytest.skip("its framework is not installed")
    done = benchmark(part, "--rounds=1", f"--seconds={41 if part == 'counts' else 0.1}")
    assert done.returncode == 0, done.stderr
    header, _, *rows = done.stdout.splitlines()
    assert header == "| Measurement | Result |"
    assert re.fullmatch(r"\| [^|]+ \| [+-]?\d[^|]+ \|", rows[0])
    assert all(row.count("|") == 3 for row in rows)
    assert f"{part} took " in done.stderr


@pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed")
def test_every_part_imports_and_takes_its_arguments(tmp_path):
    source = """
        import inspect
        from benchmarks.overhead.parts import PARTS
        for part in PARTS.values():
            inspect.signature(part.bind({"device": "sim"})).bind()
    """
    done = run_script(tmp_path, source)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("arguments", [["no-such-part"], ["--rounds=0"], ["--seconds=-1"]])
def test_bad_arguments_are_refused(arguments):
    done = benchmark(*arguments)
    assert (done.returncode, done.stdout) == (2, "")


def test_the_result_is_the_median_of_the_pairs_ratios():
    assert format_added([1, 2, 4], [1.01, 2.04, 4.4]) == "+2.0% (+1.0% to +10.0%)"
    assert format_step([0.004], [0.0041]) == "+2.5% (one round), 100 µs on 4.00 ms"


def test_the_row_from_40_s_in_leaves_out_the_earlier_steps_and_the_fits_end():
    from benchmarks.overhead.steps import settled_row
    from benchmarks.overhead.turns import Timing, Turn

    def timing(early_s, late_s):
        turns = [Turn(second, early_s if second < 40 else late_s) for second in range(60)]
        return Timing([*turns, Turn(60, 9)], steps_a_turn=1, threads_cpu_s=0)

    row = settled_row([[timing(0.02, 0.01)]], [[timing(0.5, 0.0101)]])
    assert row == ("The same, from 40 s in", "+1.00% (one round), 100 µs on 10.00 ms")
