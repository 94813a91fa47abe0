"""`utilcallbacks compare`."""

import json

import pytest

from tests.unit.reports.records import SVD, fit, save, start
from utilcallbacks.cli.main import main
from utilcallbacks.records.events import End


@pytest.fixture
def compare(tmp_path, capsys):
    def run(before, after, *options):
        files = [
            save(tmp_path / n, fit(**how)) for n, how in (("a.jsonl", before), ("b.jsonl", after))
        ]
        code = main(["compare", *map(str, files), *options])
        return code, *capsys.readouterr()

    return run


def test_it_shows_that_a_fix_worked_and_what_is_new(compare):
    code, out, _ = compare({"input_ms": 20}, {"cpu_op": SVD})
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert code == 0
    assert lines[0].startswith("B is 2.00x faster than A")
    assert "Step time 40.0 ms 20.0 ms -50.0%" in lines
    assert "GPU busy 50% 100% +50 points" in lines
    assert "Peak memory in use 4.0 GiB 4.0 GiB +0.0%" in lines
    assert any(line.startswith("gone warning [input-bound]") for line in lines)
    assert any(line.startswith("new warning [cpu-op] cpu-inputs, model.py:41") for line in lines)


def test_json_holds_the_same(compare):
    code, out, err = compare({"input_ms": 10}, {"input_ms": 40}, "--json", "--max-slowdown", "10")
    result = json.loads(out)
    assert (code, result["passed"], result["slowdown_pct"]) == (1, False, 100)
    assert result["figures"]["step_ms"] == pytest.approx({"before": 30, "after": 60})
    assert [kept["after"]["code"] for kept in result["kept"]] == ["input-bound"]
    assert err.strip().startswith("FAIL")


@pytest.mark.parametrize(
    ("after", "limit", "expected"),
    [
        ({}, "0", 0),
        ({"step_ms": 22}, "10", 0),
        ({"step_ms": 22.2}, "10%", 1),
        ({"step_ms": 10}, "10", 0),
        ({"epochs": 9}, "10", 0),
        ({"checkpoint_s": 1}, "10", 1),  # in no step's time
        ({"step_ms": 30, "batch_size": 128}, "10", 0),  # slower steps, but more samples a second
        ({"step_ms": 15, "batch_size": 32}, "10", 1),
    ],
)
def test_it_fails_only_past_the_given_slowdown(compare, after, limit, expected):
    code, out, _ = compare({}, after, "--max-slowdown", limit)
    assert code == expected
    assert out.splitlines()[-1].startswith("FAIL" if expected else "PASS")


def test_a_slowdown_alone_does_not_fail(compare):
    code, out, _ = compare({}, {"step_ms": 60})
    assert (code, out[:17]) == (0, "B is 3.00x slower")


@pytest.mark.parametrize("empty", ["a.jsonl", "b.jsonl"])
def test_a_check_that_cannot_be_made_does_not_pass(compare, empty):
    runs = [{"epochs": 0} if name == empty else {} for name in ("a.jsonl", "b.jsonl")]
    code, out, _ = compare(*runs)
    assert code == 0
    assert "cannot be compared" in out
    assert "n/a" in out
    code, _, err = compare(*runs, "--max-slowdown", "10")
    assert code == 2
    assert f"{empty} has no timed step" in err


def test_it_says_why_the_metrics_may_mislead(compare):
    after = {"card": "H200", "outcome": "failed", "ignore": ("cpu-op",), "steps": 1, "epochs": 1}
    _, out, _ = compare({}, after)
    for words in ("H200 in B", "B did not finish", "B ignores cpu-op", "B is too short"):
        assert words in out


@pytest.mark.parametrize("limit", ["-1", "nan", "inf", "fast"])
def test_a_limit_must_be_a_percentage(compare, limit):
    code, _, err = compare({}, {}, f"--max-slowdown={limit}")
    assert code == 2
    assert f"{limit!r} is not a percentage" in err


def test_programs_watched_from_outside_are_compared_by_their_length(tmp_path, capsys):
    files = [
        str(save(tmp_path / f"{s}.jsonl", [start(adapter="command"), End(s, "finished")]))
        for s in (10, 15)
    ]
    assert main(["compare", *files, "--max-slowdown", "20"]) == 1
    assert "B is 1.50x slower than A, by run time" in capsys.readouterr().out
