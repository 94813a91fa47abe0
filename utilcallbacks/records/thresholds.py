"""Every number that decides whether there is a finding, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """Shares are from 0 to 1."""

    # Below a tenth of the run, a fix is within the run-to-run noise of most machines.
    warn_cost: float = 0.10
    # Below this a cost is within the error of its own measurement, and is not mentioned.
    mention_cost: float = 0.05
    # A CPU op on fresh data under both of these, such as a random permutation, is small change.
    small_change_cost: float = 0.01
    small_change_elements: int = 1024

    # The first two steps set up kernels, metrics and buckets, and the third is traced.
    warm_up_steps: int = 3
    # Time is judged from this much steady training: four of the driver's readings.
    least_steady_s: float = 0.8
    least_steady_steps: int = 4
    least_measured_s: float = 0.4
    # With less than half of one reading inside the fit, that reading is of the time before it.
    least_reading_s: float = 0.1
    # A cost is printed mid-fit once noise cannot take it back under `warn_cost`: when it is well
    # above that after a short time, or above it after a long time.
    certain_cost: float = 0.20
    certain_after_s: float = 1.5
    settled_after_s: float = 30.0
    # A worker's queue or a framework's own bookkeeping costs this much, so no fix removes less.
    least_wait_s: float = 0.002
    # Without a GPU, overheads are small beside this or do not matter.
    least_cpu_wait_s: float = 0.010
    # Keras builds its iterator twice for each epoch, which takes up to this long on TensorFlow.
    least_start_s: float = 0.060
    # Keras waits this long whenever it stops a dataset's threads, and no setting shortens it.
    stop_threads_s: float = 0.11
    # One wait this many times the others is a one-off, such as a logger's first write.
    one_off_factor: float = 3.0
    # Fewer stack samples than this cannot place a share within a tenth.
    least_sampled_s: float = 0.3
    # A call sampled in this many steps is a habit, however long the run: samples thin out.
    habit_visits: int = 20
    # Stacks are sampled only while the GPU is less busy than this: above it nothing can warn.
    sample_below_util: float = 0.93
    # Removing a sync hides host work when the wait in it is at least this share of that work.
    sync_hides: float = 0.75
    # A helper function that launches ops for less than this share of its time is host code.
    host_only: float = 0.10
    # Healthy models launch kernels for a part of each step, so only this much idle time counts.
    small_steps_idle: float = 0.40
    # A graph is launched in a few milliseconds, and each wait for the GIL takes five.
    contended_step_s: float = 0.015
    # A healthy fit compiles for training and validation, and again for each short last batch.
    healthy_compiles: int = 4
    # Inputs that are bucketed, as advised, seldom have more shapes than this.
    bucket_compiles: int = 12
    # Validation keeps the GPU busy and is wanted, until it has this share of the steps' time.
    validation_share: float = 0.50
    # From here on the GPU is the limit, so the speed of its arithmetic matters.
    gpu_bound_util: float = 0.80
    # Under a teraflop a second, matrix products are not what a card with tensor cores waits for.
    matmul_bound_flops: float = 1e12
    # A step time that moved this much may have a new cause, so a step is traced again.
    step_change: float = 0.25
    # Slower steps are judged by themselves after a tenth of the run or this long, if that is
    # sooner. A hiccup of a file system or a neighbour is over by then.
    new_fault_s: float = 120.0

    # Taking a ready batch from another process can take this long, and no loader is quicker.
    hand_over_s: float = 0.005
    # Workers that use this share of the cores they could are short of cores.
    cpu_bound: float = 0.60
    # Workers that are blocked on the disk this often wait for storage.
    disk_bound: float = 0.30
    # A worker's own queue reads less than this for each batch.
    file_bytes_per_batch: int = 16 << 10
    # A worker has two busy threads by itself: its own, and its queue's.
    oversubscribed_threads: int = 3
    # With no more batches than this, starting an epoch is a fair part of it on any loader.
    few_batches: int = 20

    # Growth is steady when it shows in each third of this many readings.
    growth_points: int = 6
    growth_epochs: int = 4
    # Less is a list of losses, which will never fill the card.
    growth_bytes: int = 2 << 20
    growth_steps_left: int = 2_000_000
    # Metrics rightly keep a validation's predictions, which take less than this share of a card.
    validation_growth: float = 0.01
    # A longer batch or a workspace takes about a twentieth of a card.
    full_info: float = 0.90
    full_warning: float = 0.95
    # Retries with this share of the pool free inside segments mean fragmentation.
    fragmented: float = 0.20
    # A pool of half the card, half of it empty, is what makes nvidia-smi mislead.
    pool_share: float = 0.50
    # A CUDA context is well under this share of a card; a framework's pool is well over it.
    foreign_pool: float = 0.25

    # A single hot reading is a blip. Throttling counts from a share of the run, or a minute.
    throttled_least_s: float = 0.4
    throttled_share: float = 0.05
    throttled_long_s: float = 60.0
    # A neighbour that holds less is a stray context or a desktop.
    stranger_memory: float = 0.10

    # With no `stall_timeout`, a stall is this long, or this many times the longest step.
    stall_least_s: float = 30.0
    stall_factor: float = 10.0
    # Compiling, a first step and a checkpoint can rightly take this long.
    stall_patient_s: float = 1800.0

    # A healthy job has some exchange left over after each backward pass, and some jitter.
    communication_share: float = 0.25
    # Less than this a step is latency and the scheduler's noise, and does not warn.
    least_exchange_s: float = 0.010
    # A card that holds weights is unused below the first, if another is above the second.
    unused_util: float = 0.01
    used_util: float = 0.25


LIMITS = Thresholds()
