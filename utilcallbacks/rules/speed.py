"""The rules about ops and time, in the order in which a cause hides its symptoms."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ..analysis.idle_time import IdleTimeModel, severity
from ..analysis.run import Run
from ..records.findings import Finding
from ..records.thresholds import LIMITS
from ..records.units import duration
from . import steps
from .attempt import TIME_SHARES, Attempt, directly
from .between import between_findings
from .host import host_findings, logged_reads
from .input import input_findings, unseen_input
from .loop import Overhead, overheads

_IN_STEP = ("cpu-op", "cpu-tensor", "host-transfer", "host-sync", "host-code")
_BESIDE_INPUT = ("host-code", "host-sync", "loop-overhead")
_IN_EACH_STEP = ("input-bound", "host-code", "host-sync", "loop-overhead")
# If this part fails, findings stand as their rules gave them.
_WEIGHING = "the weighing of causes against their symptoms"
_REST = "the rules about what is left unexplained"


def speed_findings(run: Run, attempt: Attempt = directly) -> list[Finding]:
    """Of the whole steady run, and of its latest stretch if steps have become slower."""
    budget = attempt(TIME_SHARES, IdleTimeModel, run)
    if budget is None:
        return host_findings(run, None, attempt)
    found = _findings(budget, attempt)
    found = attempt(_WEIGHING, _behind_the_loader, budget, found) or found
    return attempt("the rule about slowed steps", _with_new_faults, run, found, attempt) or found


def _with_new_faults(run: Run, found: list[Finding], attempt: Attempt) -> list[Finding]:
    latest = run.latest
    step_s = latest.totals.step_s
    before_s = latest.step_s_before
    if not (step_s and before_s and step_s > (1 + LIMITS.step_change) * before_s):
        return found
    lasting_s = min(LIMITS.warn_cost * run.steady.seconds, LIMITS.new_fault_s)
    if latest.totals.seconds < max(lasting_s, LIMITS.certain_after_s):
        return found
    warned = {finding.code for finding in found if finding.severity == "warning"}
    since = f" Steps took {duration(before_s)} before; the cost is of the time since."
    new = [
        replace(finding, message=finding.message + since)
        for finding in _findings(IdleTimeModel(run, latest.totals), attempt)
        if finding.code in _IN_EACH_STEP and finding.code not in warned
        # Steps are what slowed, so a validation that fell in the stretch is not why.
        if finding.cause != "validation"
        if finding.severity == "warning" and (finding.cost or 0) >= LIMITS.certain_cost
    ]
    return [*new, *(f for f in found if not any(_is_same(f, other) for other in new))]


def _findings(budget: IdleTimeModel, attempt: Attempt) -> list[Finding]:
    host = host_findings(budget.run, budget, attempt)
    slow: list[Finding] = attempt("the rule about slow settings", steps.slow_settings, budget) or []
    if any(finding.cause != "no-cudnn-rnn" for finding in slow):  # a debugging mode
        host = [finding for finding in host if finding.code not in ("host-code", "host-sync")]
    if not budget.judged:
        return host + slow
    found: list[Finding] = attempt("the rules about input", input_findings, budget, attempt) or []
    found += attempt("the recompiling rule", steps.recompiling, budget) or []
    loop = attempt("the loop-overhead rules", overheads, budget, attempt) or []
    found += [one.finding for one in loop]
    if not budget.run.on_gpu:
        return host + slow + found
    host = [finding for finding in host if not attempt(_WEIGHING, _is_symptom, finding, loop)]
    found += attempt("the rule about precision", steps.arithmetic, budget) or []
    found += attempt("the rule about work between epochs", between_findings, budget) or []
    exposed = [one.finding for one in loop if one.in_each_step]
    exposed += [f for f in host + found if f.code in ("input-bound", "host-code")]
    host = [attempt(_WEIGHING, _beside, f, exposed, budget) or f for f in host]
    found = [attempt(_WEIGHING, _behind_a_sync, f, host, budget) or f for f in found]
    if any(finding.severity == "warning" for finding in slow):
        return host + slow + found
    if looped := attempt("the rule about per-sample loops", steps.per_sample_loop, budget):
        # Python's own time in the loop, and a read for each sample, are its symptoms.
        symptoms = ("host-code", "host-sync")
        host = [
            f for f in host if not (f.code in symptoms and attempt(_WEIGHING, _near, f, looped))
        ]
        return [*host, *slow, *found, looped]
    whole = attempt(_REST, _with_rest, budget, host, slow, found, loop, exposed, attempt)
    return whole or host + slow + found


def _with_rest(
    budget: IdleTimeModel,
    host: list[Finding],
    slow: list[Finding],
    found: list[Finding],
    loop: Sequence[Overhead],
    exposed: list[Finding],
    attempt: Attempt,
) -> list[Finding]:
    """All the findings, with those that take the idle time that the others leave."""
    chores = [one.finding for one in loop if _explains_step(one)]
    explained = _cost([f for f in host if f.code in _IN_STEP] + chores) + _silenced(budget)
    blamed = _cost([f for f in host if f.code != "host-code"] + exposed)
    reads = attempt("the rule about logged values", logged_reads, budget, blamed)
    if reads and reads.severity == "warning":
        explained += reads.cost or 0
    warned = _cost(f for f in found if f.code == "input-bound" and f.severity == "warning")
    rest = None
    if explained < LIMITS.mention_cost:
        rest = attempt("the rule about untimed input", unseen_input, budget)
    if rest and warned and budget.steady.input_seen:  # the timed wait and this are one cause
        return [*host, *slow, *(_with(f, rest) for f in found), *filter(None, [reads])]
    rest = rest or attempt("the small-steps rule", steps.small_steps, budget, explained, warned)
    if rest and not warned:  # its cost holds the short waits for input
        found = [finding for finding in found if finding.code != "input-bound"]
    return [*host, *slow, *found, *filter(None, (reads, rest))]


def _behind_the_loader(budget: IdleTimeModel, found: list[Finding]) -> list[Finding]:
    """A loader that works in the background and cannot keep up sets the pace."""
    pipeline = budget.run.pipelines.get("train")
    starved = (f for f in found if f.code == "input-bound" and f.cause != "batch-transfer")
    if not pipeline or all(finding.severity == "info" for finding in starved):
        return found
    # On TensorFlow, Keras adds a prefetch to whatever is not a tf.data pipeline already.
    added = budget.run.start.engine == "tensorflow" and pipeline.kind != "tf.data"
    fetches = (p for p in budget.phases if (p.kind, p.mode) == ("input", "train"))
    always = any(phase.waits * (pipeline.workers or 1) > budget.steps / 2 for phase in fetches)
    if not (always and (pipeline.workers or pipeline.prefetch or added)):
        return found
    too = " Fix the input too, or the time saved goes to waiting for it."
    return [
        replace(f, advice=f.advice + too) if f.advice and f.code in _BESIDE_INPUT else f
        for f in found
    ]


def _beside(sync: Finding, exposed: Sequence[Finding], budget: IdleTimeModel) -> Finding:
    """A sync that only exposes a larger cause keeps the cost that fixing that would leave."""
    cost = sync.cost or 0
    smaller = any(cost < LIMITS.sync_hides * (finding.cost or 0) for finding in exposed)
    if sync.code != "host-sync" or not smaller:
        return sync
    left = round(max(min(cost, budget.share(budget.cycle_idle_s) - _cost(exposed)), 0), 4)
    return replace(sync, cost=left, severity=severity(left) or "info")


def _behind_a_sync(waiting: Finding, host: Sequence[Finding], budget: IdleTimeModel) -> Finding:
    """A loader that would fit in the time blocked in a sync is only a symptom of that sync."""
    if waiting.code != "input-bound":
        return waiting
    cost = waiting.cost or 0
    syncs = _cost(f for f in host if f.code == "host-sync" and f.severity == "warning")
    blocked = budget.share(sum(sample.hidden_s for sample in budget.sampled if sample.waits))
    hidden = waiting.cause != "batch-transfer" and cost <= min(syncs, LIMITS.sync_hides * blocked)
    return replace(waiting, severity="info") if hidden else waiting


def _with(finding: Finding, inferred: Finding) -> Finding:
    same = (finding.code, finding.cause) == (inferred.code, inferred.cause)
    return replace(finding, cost=round(min(_cost([finding, inferred]), 1), 4)) if same else finding


def _cost(findings: Iterable[Finding]) -> float:
    return sum(finding.cost or 0 for finding in findings)


def _silenced(budget: IdleTimeModel) -> float:
    """The share of time on lines that have an ignore comment, which is no sign of small steps."""
    in_step = (sample for sample in budget.sampled if sample.stack.phase == "step")
    return budget.share(sum(s.seconds for s in in_step if any(x.ignored for x in s.stack.sites)))


def _explains_step(overhead: Overhead) -> bool:
    in_step = any(sample.stack.phase == "step" for sample in overhead.samples)
    return in_step or overhead.finding.cause == "empty-cache"


def _is_symptom(finding: Finding, loop: Sequence[Overhead]) -> bool:
    """A hook that is slow, or a call that saves, also copies and waits."""
    if finding.code == "host-code":  # `empty_cache` exposes it, as any sync does
        emptying = (one.finding for one in loop if one.finding.cause == "empty-cache")
        return _cost(emptying) >= LIMITS.sync_hides * (finding.cost or 0)
    if finding.code != "host-sync" and finding.cause != "download":
        return False
    return any(
        (site.file, site.line) == (finding.file, finding.line)
        for overhead, samples, _ in loop
        if overhead.severity == "warning" or finding.severity == "info"
        for sample in samples
        for site in sample.stack.sites[:1]
    )


def _is_same(one: Finding, other: Finding) -> bool:
    return (one.code, one.cause, one.file) == (other.code, other.cause, other.file)


def _near(finding: Finding, loop: Finding) -> bool:
    return finding.file == loop.file and -2 <= (finding.line or 0) - (loop.line or 0) <= 10
