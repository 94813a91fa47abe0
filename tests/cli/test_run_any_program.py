"""`run` on a program that is no Python: its cards, from outside."""

import json
import re
import sys

import pytest

import utilcallbacks
from tests.cli.commands import cli, environment
from utilcallbacks.outputs.outside import Gaps

GIB = 1 << 30


def watch(script, *options, driver="", machine="host"):
    program = f'put() {{ printf "%s %s\\n" "$@" > $DRIVER; }}; {script}'
    done = cli(
        "run",
        *options,
        "--",
        "sh",
        "-c",
        program,
        env=environment(SIMGPU_NVML=driver),
        start=[sys.executable, "-m", "tests.cli.staged", machine],
    )
    assert "Traceback" not in done.stderr and "degraded" not in done.stderr
    return done


def test_only_the_cards_of_the_process_tree_are_reported(tmp_path):
    script = f"""
        sleep 2 & put 1.pid $! 1.procmem {GIB} 1.used {2 * GIB} 1.gpu 60 1.nproc 1
        wait; exit 3
    """
    others = "count=3,0.gpu=99,0.nproc=1,0.pid=1"
    done = watch(script, "--output-dir", tmp_path, driver=others)
    card, unseen = done.stderr.splitlines()
    assert done.returncode == 3 and "Placement was not seen" in unseen
    assert re.search(r"GPU 1 \(Simulated GPU\) \| busy 60% of \d\.\d s \| no idle gaps", card)
    assert card.endswith("1.0 GiB held by the command, card 2.0 GiB of 8.0 GiB")

    report = utilcallbacks.load(tmp_path)
    assert (report.verdict.ran_on, report.outcome, report.findings) == ("unknown", "failed", [])
    assert "placement" in report.verdict.summary and "60%" in report.verdict.summary
    metrics = json.loads(cli("report", tmp_path, "--json").stdout)["epochs"][0]["metrics"]
    assert metrics["gpu/util_pct"] == pytest.approx(60)
    assert metrics["gpu/mem_device_mib"] == 2048 and metrics["gpu/weights_on_gpu_pct"] is None


def test_idle_gaps_are_counted():
    script = "put pid $$ nproc 1; for pct in 90 0 90 0 90; do put gpu $pct; sleep 0.9; done"
    # The scripted history repeats the latest value, so only polled readings show the changes.
    told = watch(script, driver="gpu=90,fail.nvmlDeviceGetSamples=3").stderr
    busy, idle_s = re.search(r"busy (\d+)% .* 2 idle gaps, ([\d.]+) s in all", told).groups()
    assert 35 < int(busy) < 70 and 1.2 <= float(idle_s) < 2.6


def test_ranks_on_one_card_are_not_strangers():
    script = f"sleep 1 & put proc.0.pid $$ proc.1.pid $! procmem {GIB} nproc 2; wait"
    told = watch(script).stderr
    assert "2.0 GiB held by the command" in told and "shared" not in told


def test_a_stranger_on_the_card_is_mentioned():
    told = watch("put proc.0.pid $$ proc.1.pid 1 nproc 2; sleep 1").stderr
    assert "shared with another process" in told


@pytest.mark.parametrize("change", ["1.pid 4000000 1.nproc 1", f"1.used {4 * GIB}"])
def test_in_a_container_the_card_is_inferred(change):
    others = "count=2,0.gpu=99,0.nproc=1,0.pid=3999999"
    told = watch(f"put {change}; sleep 1", driver=others, machine="container").stderr
    assert "GPU 1" in told and "is a guess" in told and "GPU 0" not in told


def test_someone_elses_job_is_not_taken_for_ours():
    told = watch("put pid 1 nproc 1 gpu 99; sleep 0.7").stderr
    assert "no process of the command was seen on a GPU" in told and "99%" not in told


def test_a_mig_slice_has_memory_and_no_busy_time():
    told = watch("put pid $$ nproc 1; sleep 1", driver="mig=2").stderr
    assert "GPU 0 slice 0" in told and "busy n/a" in told and "of 4.0 GiB" in told


def test_a_throttled_card_warns():
    told = watch("put pid $$ nproc 1; sleep 1.5", driver="gpu=95,reasons=64,clock=500").stderr
    assert "WARNING [throttled]" in told


@pytest.mark.parametrize(
    ("driver", "told"),
    [
        ("fail.nvmlInitWithFlags=9", "no working NVIDIA GPU"),
        ("delay.nvmlInitWithFlags=600000000", "did not answer"),
    ],
)
def test_the_command_runs_without_a_driver(driver, told, tmp_path):
    done = watch("echo ran", "--output-dir", tmp_path, driver=driver)
    assert (done.returncode, done.stdout) == (0, "ran\n") and told in done.stderr
    assert utilcallbacks.load(tmp_path).outcome == "finished"


def test_a_gap_goes_on_across_windows_and_a_sliver_is_none():
    gaps = Gaps()
    gaps.add([(0, 1, 80), (1, 1.1, 0)])
    gaps.add([(1.1, 2, 2), (2, 3, 80), (3, 3.05, 0), (3.05, 4, 80), (4, 4.5, 0)])
    assert (gaps.count, gaps.seconds, gaps.longest_s) == (2, pytest.approx(1.5), pytest.approx(1))
