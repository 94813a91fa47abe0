"""Rules about time, on records. These cover what needs cuDNN, a JAX device, or hours."""

import pytest
from msgspec.structs import replace

from utilcallbacks.analysis.run import Run
from utilcallbacks.analysis.time_split import time_split
from utilcallbacks.records.base import Site
from utilcallbacks.records.events import FORMAT, FORMAT_VERSION, End, Start
from utilcallbacks.records.gpus import Gpu, Gpus
from utilcallbacks.records.ops import HostWork, Trace
from utilcallbacks.records.placement import Device, Placement
from utilcallbacks.records.setup import Compile, Pipeline
from utilcallbacks.records.timing import LoaderLoad, PhaseTime, StackTime, Window
from utilcallbacks.rules.speed import speed_findings

LINE = Site("/train.py", 10, "training_step", "value = loss.item()")


def phase(kind, seconds, waits=0, wait_s=None, mode="train", name="", longest=None, site=None):
    wait_s = (seconds if waits else 0) if wait_s is None else wait_s
    longest = wait_s / max(waits, 1) if longest is None else longest
    return PhaseTime(kind, mode, name, site, seconds, waits, wait_s, longest)


def window(busy_s, *phases, steps=100, **more):
    seconds = sum(one.seconds for one in phases)
    more = {"timed_steps": steps, "timed_s": seconds, "measured_s": seconds} | more
    return Window(0, seconds, steps=steps, phases=phases, busy_s=busy_s, **more)


def run_of(*entries, adapter="lightning", engine="torch", cores=16, ended=True):
    run = Run(Start(FORMAT, FORMAT_VERSION, "0", "id", 0, adapter, engine, (), cores, 64))
    placement = Placement(gpu_bytes=4000, cpu_bytes=0, weights=1000, devices=("cuda:0",))
    for entry in (placement, *entries, *[End(0, "finished")] * ended):
        run.add(entry)
    return run


def warned(run):
    """The warnings' costs, by "code/cause"."""
    found = (finding for finding in speed_findings(run) if finding.severity == "warning")
    return {f"{f.code}/{f.cause}" if f.cause else f.code: f.cost for f in found}


STARVED = window(2, phase("step", 1), phase("input", 9, 100, 8))


@pytest.mark.parametrize(("cores", "workers"), [(2, 2), (4, 3), (64, 6)])
def test_the_workers_advised_are_enough_and_fit_the_cores(cores, workers):
    run = run_of(Pipeline("train", "dataloader", workers=0), STARVED, cores=cores)
    (finding,) = speed_findings(run)
    assert f"num_workers={workers} " in finding.advice
    assert finding.cost == pytest.approx(0.8)


def test_workers_that_are_blocked_on_the_disk():
    blocked = replace(STARVED, loader=LoaderLoad(seconds=5, cpu_s=1, disk_wait_s=4))
    run = run_of(Pipeline("train", "dataloader", workers=4), blocked)
    assert list(warned(run)) == ["input-bound/slow-storage"]


def test_a_sequential_map():
    run = run_of(Pipeline("train", "tf.data", prefetch=True, sequential_map=True), STARVED)
    assert "num_parallel_calls" in speed_findings(run)[0].advice


def test_the_driver_has_the_last_word():
    """Work on another stream leaves the watched one empty."""
    assert not warned(run_of(replace(STARVED, busy_s=9.8)))


def test_brief_waits_now_and_then_are_the_systems():
    hiccups = window(0.5, phase("step", 7), phase("input", 3, 400, 1.6), steps=4000)
    assert list(warned(run_of(hiccups))) == ["small-steps"]
    shards = window(7, phase("step", 7), phase("input", 3, 20), steps=4000)
    assert warned(run_of(shards)) == {"input-bound": 0.3}


@pytest.mark.parametrize(
    ("count", "steps", "ended", "warns"),
    [
        (2, 30, True, False),  # a short last batch
        (8, 500, True, False),  # buckets
        (8, 10, False, False),  # perhaps buckets
        (8, 10, True, True),
        (40, 500, False, True),
    ],
)
def test_cudnn_tuning_for_new_shapes(count, steps, ended, warns):
    tuning = (Compile("cudnn-autotune", 10, count),)
    run = run_of(window(9.8, phase("step", 10), steps=steps, compiles=tuning), ended=ended)
    assert warned(run) == ({"recompiling/cudnn-autotune": 0.5} if warns else {})
    assert time_split(run).compile_s == 10


def test_one_long_step_is_not_small_steps():
    assert not warned(run_of(window(1, phase("step", 4, longest=3))))
    assert list(warned(run_of(window(1, phase("step", 4, longest=0.05))))) == ["small-steps"]


def test_steps_of_many_batches_are_not_lone_long_steps():
    executions = [window(0.2, phase("step", 1, longest=0.5), input_seen=False)] * 2
    run = run_of(*executions, adapter="keras", engine="tensorflow")
    assert warned(run) == {"input-bound": 0.7}


@pytest.mark.parametrize(("longest", "warns"), [(0.75, True), (2.9, False)])
def test_one_late_epoch_is_not_a_stall_at_each_start(longest, warns):
    starts = phase("epoch-start", 3, 4, longest=longest)
    run = run_of(window(7, phase("step", 7), starts, epoch_starts=4, timed_s=7))
    assert list(warned(run)) == ["epoch-start-stall/few-batches"] * warns


@pytest.mark.parametrize(("start_s", "warns"), [(0.19, False), (0.6, True)])
def test_the_pause_in_which_keras_stops_its_threads_is_no_stall(start_s, warns):
    threads = Pipeline("train", "pydataset", batches=25, workers=4, processes=False)
    starts = phase("epoch-start", 3 * start_s, 3)
    epochs = window(3, phase("step", 3), starts, epoch_starts=3, timed_s=3)
    assert list(warned(run_of(threads, epochs, adapter="keras"))) == ["epoch-start-stall"] * warns


@pytest.mark.parametrize(("engine", "warns"), [("jax", True), ("torch", False)])
def test_a_batch_end_hook_that_turns_async_dispatch_off(engine, warns):
    hook = phase("callback", 0.01, name="Plots.on_train_batch_end", site=LINE)
    steps = window(3.3, phase("step", 2.7), phase("loop", 3.3, 1000), hook, steps=1000)
    run = run_of(steps, adapter="keras", engine=engine)
    assert warned(run) == (
        {"loop-overhead/callback": pytest.approx(0.45, abs=0.01)} if warns else {}
    )


def reading(mode):
    work = (HostWork("host-sync", "scalar-read", site=LINE, from_gpu=True),)
    return Trace(mode, 9, work=work), Trace(mode, 9, work=work, follow_up=True)


@pytest.mark.parametrize(("loader_s", "both"), [(2, True), (8, False)])
def test_a_sync_warns_unless_it_only_exposes_a_larger_cause(loader_s, both):
    blocked = (StackTime("step", "sync", (LINE,), None, 2, 0, 100),)
    steps = window(2, phase("step", 2), phase("input", loader_s, 100), stacks=blocked)
    expected = {"input-bound", "host-sync/scalar-read"} if both else {"input-bound"}
    assert warned(run_of(*reading("train"), steps)).keys() == expected


def test_a_sync_in_validation_is_not_charged_with_idle_time_in_training():
    stacks = (
        StackTime("step", "launch", (), "torch", 7, 3, 100),
        StackTime("step", "sync", (LINE,), None, 3, 0, 30, "validation"),
    )
    steps = window(7, phase("step", 7), phase("step", 3, mode="validation"), stacks=stacks)
    assert not warned(run_of(*reading("validation"), steps))


@pytest.mark.parametrize(
    ("owner", "warns"), [("TQDMProgressBar.on_train_batch_end", True), ("CSVLogger", False)]
)
def test_a_bars_reads_are_a_habit_even_if_few_steps_were_sampled(owner, warns):
    reads = (StackTime("callback", "sync", (), "lightning", 50, 0, 40, owner=owner),)
    phases = phase("step", 50), phase("callback", 50, name=owner)
    run = run_of(Trace("train", 9), window(55, *phases, steps=5000, stacks=reads))
    assert ("host-sync/scalar-read" in warned(run)) == warns


def test_the_python_around_a_librarys_ops_is_not_host_code():
    def with_code(seconds):
        stacks = (
            StackTime("step", "launch", (LINE,), "transformers", 10 - seconds, 10 - seconds, 100),
            StackTime("step", "code", (LINE,), "transformers", seconds, seconds, 100),
        )
        return run_of(Trace("train", 9), window(0.5, phase("step", 10), stacks=stacks))

    assert list(warned(with_code(3))) == ["small-steps"]
    assert list(warned(with_code(8))) == ["host-code"]


def test_a_fault_that_begins_after_hours_is_not_diluted():
    healthy = [window(29.9, phase("step", 30), steps=1500)] * 1000
    slow = window(6, phase("step", 3), phase("input", 27, 300, 24), steps=300)
    assert not warned(run_of(*healthy, slow))
    (finding,) = speed_findings(run_of(*healthy, *[slow] * 5))
    assert (finding.code, finding.cost) == ("input-bound", 0.8)
    assert "20 ms before" in finding.message
    assert not warned(run_of(*healthy, slow, *healthy[:9]))


@pytest.mark.parametrize(("busy_s", "told"), [(9.9, True), (6.5, False)])
def test_precision_is_told_only_when_the_gpu_is_the_limit(busy_s, told):
    cards = Gpus((Gpu(Device("cuda:0"), capability=(8, 0)),))
    trace = Trace("train", 9, float32_matmul_flops=1e12)
    found = speed_findings(run_of(cards, trace, window(busy_s, phase("step", 10))))
    assert [(f.cause, f.severity) for f in found] == [("precision", "info")] * told


def test_the_split_tells_host_time_from_the_gpus_wait():
    split = time_split(run_of(STARVED))
    assert (split.host["input"], split.gpu_wait["input"]) == (0.9, 0.8)
    assert time_split(run_of(replace(STARVED, measured_s=0))).gpu_wait["input"] is None


@pytest.mark.parametrize(
    ("stage", "step_s", "input_s", "expected"),
    [
        ("py_function", 7, 0, ["input-bound/python-in-pipeline"]),
        ("py_function", 7, 3, ["input-bound/python-in-pipeline"]),
        ("py_function", 1, 0, ["small-steps"]),
        (None, 7, 0, ["small-steps"]),
    ],
)
def test_python_in_a_pipeline_that_holds_the_step_up(stage, step_s, input_s, expected):
    pipeline = Pipeline("train", "tf.data", prefetch=True, python_stage=stage)
    phases = phase("step", step_s), phase("input", input_s, waits=100 if input_s else 0)
    run = run_of(pipeline, window(0.2 * step_s, *phases), adapter="keras", engine="tensorflow")
    assert list(warned(run)) == expected
    assert warned(run)[expected[0]] > 0.7
