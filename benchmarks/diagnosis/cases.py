"""The faults that are planted. A step takes 20 ms on the GPU unless a case says otherwise."""

from collections.abc import Iterator
from typing import Any

from .setups import Case, Fault

WORKERS = {"workers": 4}


def fault(finding: str, fixed: dict[str, Any] | None = None, **broken: Any) -> Fault:
    """A fault that the `Setup` fields in `broken` plant. Without `fixed`, the fix removes them."""
    return Fault(finding, broken, fixed or {})


def loader(ms: float, **more: Any) -> Fault:
    """A loader that takes `ms` a batch with no workers. It is fixed as advised, with workers."""
    return fault("input-bound/no-workers", {"load": ms, **WORKERS, **more}, load=ms, **more)


def host(ms: float, by: str = "sleep", where: str = "step") -> Fault:
    """Host code that takes `ms` each time."""
    return fault("host-code", host=ms, host_by=by, host_in=where)


def chore(cause: str, what: str, ms: float, where: str = "epoch") -> Fault:
    """Work of the loop around the steps, which takes `ms` each time."""
    return fault(f"loop-overhead/{cause}", chore=what, chore_ms=ms, chore_in=where)


def sync(cause: str, how: str) -> Fault:
    """A call in the step that waits for the GPU."""
    return fault(f"host-sync/{cause}", sync=how)


def validation(steps: int) -> Fault:
    """A validation of `steps` steps after each epoch."""
    return fault("loop-overhead/validation", validation=steps)


def small_steps() -> Fault:
    """Steps with next to no GPU work. The fix is a far larger batch."""
    return fault("small-steps", {"gpu": 40, "batch": 400}, gpu=0.1, batch=1)


class _CaseMaker:
    """Makes the cases of one framework."""

    def __init__(self, framework: str) -> None:
        self._framework = framework

    def __call__(self, title: str, *faults: Fault, **base: Any) -> Case:
        return Case(self._framework, title, faults, base)


def _lightning() -> Iterator[Case]:
    case = _CaseMaker("lightning")
    yield case("no workers, mild", loader(25))
    yield case("no workers, severe", loader(60))
    yield case(
        "no workers, loss read", fault("input-bound/no-workers", load=200), sync="item", gpu=100
    )
    yield case("no workers, short epochs", fault("input-bound/no-workers", load=40), steps=8)
    few = fault("input-bound/too-few-workers", WORKERS, workers=1)
    yield case("no workers, many kernels", loader(35), kernels=600)
    yield case("one worker", few, load=45)
    costly = {"load": 40, "load_by": "python"}
    yield case("one core", fault("input-bound/too-few-cores", **costly), cores=1, workers=2)
    threads = fault("input-bound/thread-oversubscription", load=120, load_by="torch", threads=8)
    yield case("8 threads a worker", threads, cores=2, workers=2)
    files = fault("input-bound/slow-storage", load=90, load_by="files")
    yield case("slow files", files, cores=2, workers=2)
    yield case("large batches", fault("input-bound/batch-transfer", batch_mib=96))
    slow_validation = fault("input-bound/no-workers", validation_load=80)
    yield case("validation loader", slow_validation, steps=15, validation=5)
    restart = fault("epoch-start-stall/worker-restart", persistent=False)
    yield case("workers restart, mild", restart, steps=20, workers=2, worker_start=100)
    yield case("workers restart, severe", restart, steps=10, workers=2, worker_start=400)
    short = fault("epoch-start-stall/few-batches", {"steps": 0}, steps=4)
    yield case("four batches an epoch", short, load=60, **WORKERS)

    yield case("host code, mild", host(26))
    yield case("host code, severe", host(60))
    yield case("pure Python", host(40, "python"))
    yield case("short pure Python", host(5, "python"), gpu=2)
    yield case("NumPy on a copy", host(15, "numpy"))
    yield case("scikit-learn metric", host(30, "sklearn"))
    yield case("NumPy before backward", host(25, "numpy"), backward=0.7)
    yield case("host code in a hook", host(40, "python", "hook"))
    yield case("host code in a metric", host(20, "numpy", "metric"))
    yield case("host code in validation", host(60, "numpy", "validation"), steps=15, validation=5)
    yield case("host code every tenth step", host(200, "numpy", "sometimes"))

    yield case("item() exposes the loader", sync("scalar-read", "item"), loader(12))
    yield case("item() exposes host code", sync("scalar-read", "item"), host=12)
    yield case("print exposes host code", sync("scalar-read", "print"), host=8)
    yield case("tolist() exposes launches", sync("scalar-read", "tolist"), layers=60)
    yield case("boolean masks", sync("data-dependent-shape", "mask"), host=12)
    yield case("synchronize()", sync("explicit", "synchronize"), host=12)
    yield case("progress bar exposes the loader", loader(40), sync="bar", gpu=80)
    yield case("progress bar exposes launches", sync("scalar-read", "bar"), layers=200)

    yield case("SVD on a copy", fault("cpu-op/cpu-inputs", placed="svd", size=300))
    yield case("mask made on the CPU", fault("cpu-op/cpu-inputs", placed="mask", size=2000))
    yield case("layer on the CPU", fault("cpu-tensor/weight", placed="layer", size=1500))
    yield case("round trip", fault("host-transfer/round-trip", placed="round-trip", size=15))
    upload = fault("host-transfer/repeated-upload", placed="upload", size=64)
    yield case("constant uploaded", upload)

    yield case("checkpoint, mild", chore("checkpoint", "checkpoint", 70), steps=15)
    yield case("checkpoint, severe", chore("checkpoint", "checkpoint", 400), steps=10)
    yield case("torch.save in the step", chore("checkpoint", "save", 15, "step"))
    yield case("torch.save in a hook", chore("checkpoint", "save", 200, "hook"), steps=15)
    yield case("logger", chore("logging", "logger", 15, "step"))
    yield case("callback each step", chore("callback", "callback", 35, "batch"))
    yield case("callback each epoch", chore("callback", "callback", 200), steps=15)
    yield case("epoch-end hook", chore("callback", "callback", 200, "hook"), steps=15)
    yield case("long validation", validation(25), steps=8)
    yield case("gc.collect()", chore("garbage-collection", "gc", 0, "step"), gpu=50)
    yield case("empty_cache()", chore("empty-cache", "empty-cache", 0, "batch"), layers=100)

    yield case("tiny model", small_steps())
    yield case("new shapes", fault("recompiling/torch-compile", {"slow": "padded"}, slow="shapes"))
    yield case("anomaly mode", fault("slow-path/anomaly-detection", slow="anomaly"), layers=40)
    block = fault("slow-path/anomaly-detection", slow="anomaly-block")
    yield case("anomaly block", block, layers=40, gpu=8)
    yield case("loop over samples", fault("slow-path/per-sample-loop", slow="samples"), batch=256)

    yield case(
        "loader and checkpoint", loader(55), chore("checkpoint", "checkpoint", 150), steps=10
    )
    yield case(
        "checkpoint and loader", loader(30), chore("checkpoint", "checkpoint", 400), steps=10
    )
    yield case("host code and loader", host(50), loader(20))
    yield case("loader and NumPy", loader(60), host(20, "numpy"))
    yield case("logger and host code", chore("logging", "logger", 50, "step"), host(35))

    yield case("hidden loader", load=12)
    yield case("hidden host code", host=12)
    yield case("full launch queue", kernels=600, load=8, host=5)
    yield case("hidden callback", chore="callback", chore_ms=12, chore_in="batch")
    yield case("hidden loader, short epochs", load=12, steps=10, validation=3)
    yield case("item() before backward", sync="item", backward=0.7, load=8, gpu=100)
    yield case("item() alone", sync="item", gpu=100)
    yield case("progress bar alone", sync="bar", gpu=40)
    yield case("quick checkpoint", chore="checkpoint", steps=30, validation=5)


def _keras(case: _CaseMaker, prefetches: bool, **step: Any) -> Iterator[Case]:
    """The cases for any Keras backend. `prefetches` is whether it reads batches ahead."""
    data = step | {"source": "pydataset"}
    epochs = step | {"source": "tf.data" if prefetches else ""}
    yield case("PyDataset, mild", loader(45 if prefetches else 12), **data)
    yield case("PyDataset, severe", loader(80), **data)
    generator = fault(
        "input-bound/no-workers",
        {"source": "pydataset", "load": 80, **WORKERS},
        source="generator",
        load=80,
    )
    yield case("generator", generator, **step)
    yield case("DataLoader", loader(60), source="dataloader", **step)
    python = fault("input-bound/python-in-pipeline", load=70, load_by="python")
    yield case("py_function in tf.data", python, source="tf.data", **step)
    shuffle = fault("epoch-start-stall/shuffle-buffer", {"shuffle": "before"}, shuffle="after")
    yield case("shuffle buffer", shuffle, source="tf.data", load=15, steps=15, **step)
    yield case("checkpoint, mild", chore("checkpoint", "checkpoint", 120), steps=12, **epochs)
    yield case("checkpoint each step", chore("checkpoint", "checkpoint", 30, "batch"), **step)
    yield case("logger", chore("logging", "logger", 15, "batch"), **step)
    yield case("callback each step", chore("callback", "callback", 30, "batch"), **step)
    yield case("callback each epoch", chore("callback", "callback", 300), steps=12, **epochs)
    yield case("gc.collect()", chore("garbage-collection", "gc", 0), steps=8, **epochs)
    yield case("long validation", validation(40), steps=8, **epochs)
    yield case("tiny model", small_steps())
    pair = fault("input-bound/no-workers", load=100), chore("checkpoint", "checkpoint", 250)
    yield case("loader and checkpoint", *pair, steps=10, **data)
    pair = loader(120 if prefetches else 20), chore("callback", "callback", 60, "batch")
    yield case("callback and loader", *pair, **data)
    yield case("prefetched tf.data", source="tf.data", load=15, **step)
    yield case("quick callback", chore="callback", chore_in="batch", **step)
    yield case("short validation", steps=15, validation=5, **step)


def _keras_torch() -> Iterator[Case]:
    case = _CaseMaker("keras_torch")
    yield from _keras(case, prefetches=False, gpu=30)
    yield case("host code in a layer", host(60, "python"), gpu=30)
    yield case("NumPy in a metric", host(25, "numpy", "metric"), gpu=30)
    yield case("SVD on a copy", fault("cpu-op/cpu-inputs", placed="svd", size=300), gpu=30)
    yield case("4 steps an execution", loader(60), source="pydataset", executions=4, gpu=30)
    yield case("hidden host code", host=15, gpu=30)


def _keras_tensorflow() -> Iterator[Case]:
    case = _CaseMaker("keras_tensorflow")
    yield from _keras(case, prefetches=True, gpu=30)
    data = {"source": "tf.data", "gpu": 30}
    yield case("no prefetch", fault("input-bound/no-prefetch", prefetch=False), load=20, **data)
    yield case("numpy_function", fault("cpu-op/host-callback", host=25), gpu=30)
    yield case("run_eagerly", fault("slow-path/eager", slow="eager"), layers=10, gpu=30)
    yield case("new lengths", fault("recompiling/retrace", {"slow": "padded"}, slow="shapes"))
    python = fault("input-bound/python-in-pipeline", load=70, load_by="python")
    yield case("4 steps an execution", python, executions=4, **data)


CASES = [*_lightning(), *_keras_torch(), *_keras_tensorflow()]
