"""Host work in the step, with its costs: op findings, syncs, and `host-code`."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ..analysis.idle_time import IdleTimeModel, Sampled, severity
from ..analysis.run import Run
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.ops import HostWork
from ..records.thresholds import LIMITS
from ..records.units import duration
from . import host_code
from .attempt import OP_COSTS, OP_RULE, Attempt
from .ops import Merged, op_findings
from .prices import Prices


def host_findings(run: Run, budget: IdleTimeModel | None, attempt: Attempt) -> list[Finding]:
    """Findings about ops with their costs, then the host code that none of them explains."""
    prices = attempt(OP_COSTS, Prices, budget) if budget else None

    def price(work: HostWork) -> float | None:
        return attempt(OP_COSTS, prices.of, work) if prices else None

    ops = attempt(OP_RULE, op_findings, run.worst_placement, run.work(), price, run.on_gpu) or []
    merged = ops
    if budget and budget.judged and run.on_gpu:
        merged = ops + (attempt("the rule about synchronize", _untraced_syncs, budget, ops) or [])
        merged = attempt("the host-code rule", _all_host_code, budget, ops, merged) or merged
    return [finding for finding, _ in merged]


def _all_host_code(
    budget: IdleTimeModel, ops: Sequence[Merged], merged: list[Merged]
) -> list[Merged]:
    """`merged`, with the host code that `ops` do not explain."""
    prices = Prices(budget)
    explained = {s for _, works in ops for work in works for s in prices.samples(work)}
    small: list[Sampled] = []
    for piece in host_code.pieces(budget, explained):
        if budget.share(_exposed_s(budget, piece)) >= LIMITS.warn_cost:
            merged = _with_host_code(budget, prices, piece, merged)
        elif _idle_s(piece) >= LIMITS.least_wait_s / 4 * budget.steps:
            small += piece
    return _with_host_code(budget, prices, small, merged)


def logged_reads(budget: IdleTimeModel, explained: float) -> Finding | None:
    """Lightning's own reads are by design, so they warn only if nothing else is to blame."""
    reads = [
        sample
        for sample in budget.sampled
        if sample.waits
        and not sample.stack.sites
        and sample.stack.mode == "train"
        and sample.stack.phase in ("step", "callback")
        and "lightning" in (sample.stack.library or "")
    ]
    cost = budget.share(budget.blocked_s(reads))
    if cost < LIMITS.warn_cost:
        return None
    bar = "ProgressBar" in max(reads, key=lambda sample: sample.hidden_s).stack.owner
    # A logger reads in few steps, unless it is told otherwise. The bar reads in each.
    often = min(budget.steps / 10, LIMITS.habit_visits) if bar else budget.steps / 10
    if not any(sample.stack.visits > often for sample in reads):
        return None
    unexplained = budget.share(budget.cycle_idle_s) - explained
    cost = round(max(min(cost, unexplained), 0), 4)
    least = LIMITS.warn_cost if unexplained >= LIMITS.small_steps_idle else LIMITS.certain_cost
    return Finding(
        code="host-sync",
        cause="scalar-read",
        severity="warning" if cost >= least else "info",
        message=f"Logged values are read from the GPU for the {'progress bar' if bar else 'logger'}"
        ", so the host waits.",
        advice="Log them without prog_bar=True, or with on_step=False and on_epoch=True."
        if bar
        else "Raise the Trainer's log_every_n_steps.",
        cost=cost,
    )


def _untraced_syncs(budget: IdleTimeModel, merged: Sequence[Merged]) -> list[Merged]:
    """Calls to synchronize that the samples found and no traced step did."""
    known = [site for _, works in merged for w in works for site in (w.site, *w.related) if site]
    by_line: dict[Site, list[Sampled]] = defaultdict(list)
    for sample in budget.sampled:
        sites = sample.stack.sites
        own = sample.stack.activity == "code" and sites and ".synchronize(" in sites[0].text
        if (own or sample.stack.activity == "explicit-sync") and sites and sites[0] not in known:
            by_line[sites[0]].append(sample)
    found: list[Merged] = []
    for site, samples in by_line.items():
        cost = budget.share(budget.blocked_s(samples))
        habit = "synchronize" in site.text and not site.ignored and host_code.recurs(samples)
        if habit and (level := severity(cost)):
            finding = Finding(
                code="host-sync",
                cause="explicit",
                severity=level,
                op="synchronize",
                cost=cost,
                message="This call waits until the GPU has finished everything queued.",
                advice="Drop it, unless you are timing the GPU.",
                **at(site),
            )
            found.append((finding, (HostWork("host-sync", "explicit", site=site),)))
    return found


def _idle_s(samples: Sequence[Sampled]) -> float:
    return sum(sample.idle_s for sample in samples)


def _exposed_s(budget: IdleTimeModel, samples: Sequence[Sampled]) -> float:
    idle = _idle_s(samples)
    if idle < LIMITS.least_wait_s / 2 * budget.steps:  # any step's Python takes this long
        return 0
    hidden = sum(sample.hidden_s for sample in samples if sample.stack.mode == "train")
    seconds = budget.exposed_s(idle, idle + hidden)
    return seconds if seconds > idle or budget.idle_share is None else min(idle, budget.step_idle_s)


def _with_host_code(
    budget: IdleTimeModel, prices: Prices, samples: list[Sampled], merged: list[Merged]
) -> list[Merged]:
    """Add a piece of host code, as a cause, or as the symptom of a sync that exposes it."""
    seconds = _exposed_s(budget, samples)
    if not severity(budget.share(seconds)):
        return merged
    hot = host_code.hottest(samples).stack
    site = hot.sites[0]
    each = _each(budget, samples)
    feeds = []
    waits = set()
    for found in (m for m in merged if m[0].cause == "download"):
        blocked = {sample for work in found[1] for sample in prices.samples(work)}
        stacks = [*(s.stack.sites for s in blocked), *((w.site,) for w in found[1] if w.site)]
        if host_code.comes_before(stacks, samples):
            feeds.append(found)
            waits |= blocked
    if feeds:
        seconds = budget.blocked_s(waits, seconds)
    syncs = [m for m in merged if m[0].code == "host-sync" and m[0].severity == "warning"]
    overlapped = sum(sync.cost or 0 for sync, _ in syncs)
    if not feeds and overlapped >= LIMITS.sync_hides * budget.share(seconds):
        cause = max(syncs, key=lambda m: m[0].cost or 0)
        told = f"{cause[0].message} The GPU then idles for {each} in host code at {site}."
        return [(replace(m[0], message=told), m[1]) if m is cause else m for m in merged]
    whose = f"{hot.library} code" if hot.library and hot.library != "python" else "host code"
    within = next((s.function for s in hot.sites if s.function != "<lambda>"), "a lambda")
    caller = f", called from {hot.sites[-1]}" if hot.sites[1:] else ""
    copied = ", on data copied from the GPU" if feeds else ""
    finding = Finding(
        code="host-code",
        severity=severity(budget.share(seconds)) or "info",
        message=f"The GPU waits {each} for {whose} in {within}{caller}{copied}.",
        advice="Compute it with tensors on the device instead. If it has to run on the host, run "
        "it less often, or outside the training thread.",
        cost=budget.share(seconds),
        **at(site),
    )
    if finding.severity == "info":  # the download is the warning, then
        return merged if feeds else [*merged, (finding, ())]
    return [*(m for m in merged if not any(m is fed for fed in feeds)), (finding, ())]


def _each(budget: IdleTimeModel, samples: Sequence[Sampled]) -> str:
    if all(sample.stack.mode == "validation" for sample in samples):
        return f"{duration(_idle_s(samples) / max(budget.steady.validations, 1))} a validation"
    return f"{duration(_idle_s(samples) / budget.steps)} a step"
