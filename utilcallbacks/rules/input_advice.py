"""Why a pipeline is slow, and the fix that is safe for it on these cores."""

import math
from typing import NamedTuple

from ..analysis.idle_time import IdleTimeModel
from ..records.base import Site
from ..records.setup import Pipeline
from ..records.thresholds import LIMITS
from ..records.units import plural

_CHEAPER = (
    "make a sample cheaper: decode and resize once and store the result, or augment on the GPU."
)
_KERAS_SOURCES = {"pydataset": "PyDataset", "sequence": "Sequence"}


class Explanation(NamedTuple):
    cause: str | None
    why: str
    advice: str


def explain(budget: IdleTimeModel, pipeline: Pipeline, wait_s: float) -> Explanation:
    """`wait_s` is the training thread's wait for one batch."""
    if pipeline.kind == "tf.data":
        return _tf_data(budget, pipeline, wait_s)
    if pipeline.on_gpu:
        return Explanation(
            None,
            "Its data is on the GPU already, and is gathered one sample at a time.",
            "Slice whole batches from the tensors instead of going through a DataLoader.",
        )
    if pipeline.workers is None:
        return Explanation(
            None, "", "Prepare batches ahead of the step, in other processes, or " + _CHEAPER
        )
    return _with_workers(budget, pipeline, pipeline.workers, wait_s)


def explain_start(pipeline: Pipeline, steps_in_epoch: float, own: Site | None) -> Explanation:
    """Why an epoch's first batch is late. `own` is the user's line, if to blame."""
    if own:
        return Explanation(
            None, f"The time goes to {own.function}.", "Do that work once, or ahead of the epoch."
        )
    if pipeline.workers and pipeline.kind == "dataloader" and not pipeline.persistent:
        return Explanation(
            "worker-restart",
            f"The DataLoader starts its {plural(pipeline.workers, 'worker')} anew each time.",
            "Set persistent_workers=True.",
        )
    if pipeline.workers and pipeline.kind in _KERAS_SOURCES and pipeline.processes:
        return Explanation(
            "worker-restart",
            f"Keras starts the {_KERAS_SOURCES[pipeline.kind]}'s processes anew each time.",
            "Use threads (use_multiprocessing=False) if the work releases the GIL, or make "
            "epochs longer.",
        )
    if (pipeline.shuffle_buffer or 0) > 2 * (pipeline.batch_size or 1):
        return Explanation(
            "shuffle-buffer",
            f"A shuffle buffer of {pipeline.shuffle_buffer:,} samples has to fill first.",
            "Shuffle before the costly stage, or cache() before the shuffle. A smaller buffer "
            "fills sooner, but mixes less well.",
        )
    batches = pipeline.batches or round(steps_in_epoch)
    if batches <= LIMITS.few_batches:
        return Explanation(
            "few-batches",
            f"An epoch has only {batches} batches to spread that over.",
            "Make epochs longer: repeat the data within an epoch, and run fewer of them.",
        )
    return Explanation(
        None, "", "Move one-off work out of the start of the dataset's iterator and its sampler."
    )


def _with_workers(
    budget: IdleTimeModel, pipeline: Pipeline, workers: int, wait_s: float
) -> Explanation:
    start = budget.run.start
    load = budget.steady.loader
    cores = start.cores or 1
    of = f" of the machine's {start.machine_cores}" if (start.machine_cores or 0) > cores else ""
    may_use = f"this process may use {plural(cores, 'core')}{of}"
    watched = load if load and load.seconds > 0 and workers else None
    # Unwatched workers are taken to compute, as most do.
    cpu_share = watched.cpu_s / watched.seconds / min(cores, workers) if watched else 1
    computing = cpu_share >= LIMITS.cpu_bound / 2
    threads = watched.busy_threads if watched else 1
    pools = computing and workers > 1 and threads >= LIMITS.oversubscribed_threads
    if pools and workers * threads > cores > 1:
        return Explanation(
            "thread-oversubscription",
            f"{plural(workers, 'worker')} of {threads} threads each compete, and {may_use}.",
            "Give each worker one thread: set OMP_NUM_THREADS=1, and call cv2.setNumThreads(0) "
            "if you use OpenCV.",
        )
    if watched and not computing:
        batches = watched.seconds / (budget.steady.step_s or wait_s)
        reads = watched.read_bytes > LIMITS.file_bytes_per_batch * batches and workers >= cores
        if reads or watched.disk_wait_s >= LIMITS.disk_bound * watched.seconds:
            return Explanation(
                "slow-storage",
                "The workers spend their time waiting for files, not computing.",
                "Copy the data to a local disk, or pack small files into large shards.",
            )
    if cores == 1 or (workers >= cores and computing):
        return Explanation(
            "too-few-cores",
            f"The loader has {plural(workers, 'worker')}, and {may_use}.",
            "Ask the scheduler or the container for more cores (SLURM's --cpus-per-task, "
            "Docker's --cpus), or " + _CHEAPER,
        )
    if workers >= cores:
        return Explanation(
            None,
            f"Its {plural(workers, 'worker')} mostly wait for something other than the CPU.",
            "Look for network calls, locks or sleeps in the dataset, and cache what they fetch.",
        )
    return _more_workers(budget, pipeline, workers, wait_s, may_use)


def _more_workers(
    budget: IdleTimeModel, pipeline: Pipeline, workers: int, wait_s: float, may_use: str
) -> Explanation:
    cores = budget.run.start.cores or 1
    step_s = budget.steady.step_s or wait_s
    making_s = workers * step_s if workers else wait_s
    busy_s = max(step_s * (1 - (budget.idle_share or 0)), step_s - wait_s, LIMITS.least_wait_s)
    spare = cores - 1 if cores > 2 else cores  # the training thread needs one too
    wanted = min(max(math.ceil(making_s / busy_s) + 1, workers + 1), max(spare, workers + 1), 32)
    advice = f"Set num_workers={wanted} and persistent_workers=True on the DataLoader."
    if pipeline.kind != "dataloader":
        to = "fit" if pipeline.kind == "sequence" else "the PyDataset's constructor"
        advice = (
            f"Pass workers={wanted} to {to}, with use_multiprocessing=True if its work is pure "
            "Python."
        )
    if pipeline.in_memory:
        advice += " As the data is in tensors, slicing whole batches from them is quicker still."
    if pipeline.kind == "generator":
        advice = f"A generator cannot be shared out. Write it as a keras.utils.PyDataset. {advice}"
    if pipeline.iterable:
        advice += (
            " First shard the IterableDataset by get_worker_info(), or each worker repeats it."
        )
    if not workers:
        why = f"Batches are made one at a time, with no workers, and {may_use}."
        return Explanation("no-workers", why, advice)
    why = f"The loader has {plural(workers, 'worker')}, and {may_use}."
    return Explanation("too-few-workers", why, advice)


def _tf_data(budget: IdleTimeModel, pipeline: Pipeline, wait_s: float) -> Explanation:
    prefetch = "End the pipeline with .prefetch(tf.data.AUTOTUNE)."
    rest_s = (budget.steady.step_s or 0) - wait_s
    if pipeline.prefetch is False and (wait_s < 1.5 * rest_s or not _has_slow_stage(pipeline)):
        return Explanation("no-prefetch", "The pipeline waits for the step to ask.", prefetch)
    also = f" {prefetch}" if pipeline.prefetch is False else ""
    if pipeline.python_stage:
        return Explanation(
            "python-in-pipeline",
            f"A {pipeline.python_stage} stage runs Python, which holds the GIL.",
            "Write that stage with TensorFlow ops, or run it in separate processes, as a "
            f"keras.utils.PyDataset with use_multiprocessing=True does.{also}",
        )
    if budget.run.start.cores == 1:
        return Explanation(
            "too-few-cores", "This process may use 1 core.", "Ask for more cores, or " + _CHEAPER
        )
    if pipeline.sequential_map:
        return Explanation(
            "too-few-workers",
            "A map stage handles one element at a time.",
            f"Pass num_parallel_calls=tf.data.AUTOTUNE to map.{also}",
        )
    return Explanation(None, "", "Add cache() after the costly stage, or " + _CHEAPER)


def _has_slow_stage(pipeline: Pipeline) -> bool:
    return bool(pipeline.python_stage or pipeline.sequential_map)
