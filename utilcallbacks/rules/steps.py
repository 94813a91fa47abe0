"""The step itself: `recompiling`, `slow-path` and `small-steps`."""

from collections.abc import Sequence

from ..analysis.idle_time import IdleTimeModel, is_silenced, severity
from ..records.findings import Finding, at
from ..records.setup import SlowSetting
from ..records.thresholds import LIMITS
from ..records.units import amount, duration

_BUCKET = "pad or bucket the inputs to a few fixed shapes."
_RECOMPILES = {
    "retrace": (
        "TensorFlow has traced the step again",
        "Leave the varying dimension open (None) in the input's signature, or " + _BUCKET,
    ),
    "xla": ("XLA has compiled the step again", "XLA compiles once for each shape: " + _BUCKET),
    "torch-compile": (
        "torch.compile has compiled again",
        "Run with TORCH_LOGS=recompiles to see why. For shapes, pass dynamic=True or " + _BUCKET,
    ),
    "cudnn-autotune": (
        "cuDNN has tuned its kernels for a new input shape",
        "Set torch.backends.cudnn.benchmark = False, or " + _BUCKET,
    ),
}
_SLOW = {
    "eager": "{setting} runs the step op by op from Python.",
    "anomaly-detection": "{setting} checks every gradient for NaN, which waits for the GPU.",
    "launch-blocking": "{setting} makes the host wait for every kernel.",
}
_AROUND_A_STEP = ("input", "transfer", "loop")
_FOR_DEBUGGING = "Keep it for debugging, and turn it off to train."
# Cards whose float64 runs at half the speed of float32. The others run it at 1/32 or less.
_FAST_AT_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}


def recompiling(budget: IdleTimeModel) -> list[Finding]:
    """Compiles past the first few, which every healthy fit has."""
    found = []
    cards = budget.steady.cards
    # The GPU may work through its queue while the host compiles.
    measured = budget.run.on_gpu and cards.measured_s >= LIMITS.least_measured_s
    idle = round(max(1 - cards.busy_s / cards.measured_s, 0), 4) if measured else 1
    for compiled in budget.recompiles if budget.judged else ():
        cost = min(budget.share(compiled.seconds or 0), idle)
        what, advice = _RECOMPILES[compiled.cause]
        each = duration((compiled.seconds or 0) / compiled.count)
        latest = f" The latest: {compiled.detail}." if compiled.detail else ""
        message = f"{what} {compiled.count} times, at {each} each.{latest}"
        if level := severity(cost):
            found.append(
                Finding(
                    code="recompiling",
                    cause=compiled.cause,
                    severity=level,
                    message=message,
                    advice=advice,
                    cost=cost,
                )
            )
    return found


def slow_settings(budget: IdleTimeModel) -> list[Finding]:
    """These explain the idle time inside the step."""
    known = budget.judged and budget.idle_share is not None
    cost = budget.share(budget.step_idle_s) if known else None
    settings = budget.run.settings.slow
    found = [
        Finding(
            code="slow-path",
            cause=slow.cause,
            severity="warning",
            message=_SLOW[slow.cause].format(setting=slow.setting),
            advice=_FOR_DEBUGGING,
            cost=cost,
        )
        for slow in settings
        if slow.cause in _SLOW
    ]
    trace = budget.run.traces.get("train")
    block = trace.anomaly if trace and not found else None
    if block and not is_silenced(block, "slow-path"):
        message = "A detect_anomaly block records a Python traceback for every op in it."
        found.append(
            Finding(
                code="slow-path",
                cause="anomaly-detection",
                severity="warning",
                message=message,
                advice=_FOR_DEBUGGING,
                cost=cost,
                **at(block),
            )
        )
    if rnns := [slow for slow in settings if slow.cause == "no-cudnn-rnn"]:
        found.append(_no_cudnn(budget, rnns, None if found else cost))
    return found


def _no_cudnn(budget: IdleTimeModel, rnns: Sequence[SlowSetting], cost: float | None) -> Finding:
    others = f" So do {', '.join(str(rnn.layer) for rnn in rnns[1:4])}." if rnns[1:] else ""
    # A run that ended before its cost was measured still has the slow path.
    unmeasured = cost is None and budget.run.on_gpu and budget.run.end is not None
    return Finding(
        code="slow-path",
        cause="no-cudnn-rnn",
        severity="warning" if unmeasured or (cost or 0) >= LIMITS.warn_cost else "info",
        message=f"With {rnns[0].setting}, {rnns[0].layer} cannot use cuDNN's fused kernel, and "
        f"launches many small GPU kernels for each time step.{others}",
        advice="Remove that argument if you can. That changes the model, so check its accuracy.",
        layer=rnns[0].layer,
        cost=cost,
    )


def arithmetic(budget: IdleTimeModel) -> list[Finding]:
    """The speed of a card's arithmetic matters only when the GPU is the limit."""
    run = budget.run
    trace = budget.run.traces.get("train")
    capability = next((card.capability for card in run.cards if card.capability), None)
    bound = budget.idle_share is not None and 1 - budget.idle_share >= LIMITS.gpu_bound_util
    if not (budget.judged and bound and capability and run.placement):
        return []
    doubles = 2 * run.placement.float64_bytes > run.placement.gpu_bytes or bool(
        trace and 2 * trace.float64_ops > trace.gpu_ops
    )
    if doubles and capability not in _FAST_AT_FLOAT64:
        message = (
            "The GPU is the limit, and it computes in float64, which this card does at 1/32 of "
            "its float32 speed or less."
        )
        advice = "Convert the data and the model to float32, unless you need the precision."
        return [
            Finding(
                code="slow-path",
                cause="float64",
                severity="warning",
                message=message,
                advice=advice,
            )
        ]
    flops = trace.float32_matmul_flops / (budget.steady.step_s or 1) if trace else 0
    if flops >= LIMITS.matmul_bound_flops and capability >= (7, 0):
        message = "the matrix products are in float32, which leaves the tensor cores unused"
        kind = "bf16" if capability >= (8, 0) else "float16"
        advice = f"Try {kind} mixed precision, and check the model's accuracy."
        return [
            Finding(
                code="slow-path", cause="precision", severity="info", message=message, advice=advice
            )
        ]
    return []


def per_sample_loop(budget: IdleTimeModel) -> Finding | None:
    """A Python loop over the batch's samples, where the step has idle time to show for it."""
    trace = budget.run.traces.get("train")
    cost = budget.share(budget.avoidable_step_idle_s)
    if not trace or not trace.per_sample_loop or not (level := severity(cost)):
        return None
    if is_silenced(trace.per_sample_loop, "slow-path"):
        return None
    return Finding(
        code="slow-path",
        cause="per-sample-loop",
        severity=level,
        message="This takes the batch apart, and launches tiny kernels for one sample at a time.",
        advice="Apply the ops to the whole batch at once, or use torch.vmap.",
        cost=cost,
        **at(trace.per_sample_loop),
    )


def small_steps(budget: IdleTimeModel, explained: float, warned: float) -> Finding | None:
    """Idle time inside the step, beyond the share that other findings have `explained`.

    Larger steps also spread the loop's time around each, unless another finding has `warned` of it.
    """
    cost = round(budget.share(budget.usual_step_idle_s) - explained, 4)
    # Work on another stream leaves the watched queue empty, so only the driver can say this.
    if budget.steady.measured_s < LIMITS.least_measured_s or cost < LIMITS.small_steps_idle:
        return None
    queued = sum(sample.hidden_s for sample in budget.sampled)
    if budget.share(queued) > 1 - LIMITS.small_steps_idle / 2:
        return None  # the queue was full, whatever the driver said
    around = (p for p in budget.phases if p.mode == "train" and p.kind in _AROUND_A_STEP)
    around_s = min(sum(phase.wait_s for phase in around), budget.idle_s - budget.step_idle_s)
    cost = round(min(cost + max(budget.share(around_s) - warned, 0), 1), 4)
    run = budget.run
    batch = next((p.batch_size for m, p in run.pipelines.items() if m == "train"), None)
    size = f" for {amount(run.placement.weights)} weights" if run.placement else ""
    size += f" and a batch of {batch}" if batch and size else ""
    fuse = "steps_per_execution" if run.start.adapter == "keras" else "torch.compile"
    return Finding(
        code="small-steps",
        severity="warning",
        message="Each step has too little work to keep the GPU busy: launching it takes longer "
        f"than running it. Low utilization is normal{size}.",
        advice=f"Give each step more work, with a larger batch or {fuse}. For a model this small, "
        "the CPU may be faster."
        if run.placement and run.placement.weights < 1_000_000
        else f"Give each step more work, with a larger batch or {fuse}.",
        cost=cost,
    )
