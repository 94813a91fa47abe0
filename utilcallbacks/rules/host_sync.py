"""A line makes the host wait for the GPU, so it cannot queue work ahead.

That costs only as much as the GPU idles afterwards.

- `scalar-read`: `.item()`, `float(t)`, `if t:`, printing a tensor, or a `linalg` op that checks
  its status. Keep it as a tensor and read it once in many steps; use the op's `_ex` form.
- `data-dependent-shape`: a boolean index, `nonzero`, `unique`, or `one_hot` with no `num_classes`.
  Use a form with a fixed shape, such as `where`.
- `explicit`: `synchronize()`. Remove it, unless you are timing.
- null: a blocking upload of one value, such as `torch.tensor(1.0, device=...)`. Make it once, or
  pass a Python number.

```python
# Before
total += loss.item()
# After
total += loss.detach()
```
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ..analysis.idle_time import Sampled, severity
from ..analysis.ignoring import is_ignored_at
from ..analysis.op_groups import OpGroup
from ..analysis.samples import recurs
from ..capabilities import LoggedValues, frameworks
from ..records.base import Site
from ..records.findings import Finding, at
from ..records.ops import HostWork
from ..records.thresholds import LIMITS
from ..records.timing import PhaseKind
from .core.context import Candidate, Context, total_cost
from .core.rule import Check, Rule, Stage, Topic
from .core.settling import when_cost_is_clear
from .shared.ops import Wording, how_often, work_candidates

CODE = "host-sync"
# A call sampled in this many steps is a habit, however long the run: samples thin out.
MIN_HABIT_VISITS = 20

# By cause: what happens, and the advice.
_WORDING = {
    "scalar-read": (
        "A value is read from the GPU",
        "Keep the value as a tensor (add it up with .detach(), choose with torch.where) and read "
        "it once in many steps.",
    ),
    "data-dependent-shape": (
        "An output shape depends on the data",
        "Use a form whose output shape is fixed, such as torch.where or masked_fill in place of a "
        "boolean index, or give the op its size (num_classes, output_size).",
    ),
    "explicit": (
        "The device is synchronized",
        "Remove the call, or keep it for timing only: torch orders the GPU's work by itself.",
    ),
    None: (
        "A value is sent up from the host",
        "Make the tensor once and keep it on the GPU, or pass a plain Python number.",
    ),
}
_LINALG_WITH_EX_FORM = ("linalg_inv", "linalg_solve", "linalg_cholesky", "linalg_lu_factor")


def check_traced(context: Context) -> Iterator[Candidate]:
    """Find the waits that traced steps made."""
    return work_candidates(context, CODE, _describe)


def _describe(group: OpGroup) -> Wording:
    work = group.works[0]
    what, advice = _WORDING.get(work.cause, _WORDING[None])
    if work.cause == "scalar-read" and work.op and work.op.startswith("linalg"):
        what = "A status is read from the GPU"
        advice = "Call it once on a batch of matrices, or less often."
        if work.op in _LINALG_WITH_EX_FORM:
            advice = f"Use torch.{work.op.replace('_', '.', 1)}_ex, which skips the check."
    op = f" ({work.op})" if work.op not in (None, "to", "synchronize") else ""
    return Wording(f"{what}{op} {how_often(group)}, so the host waits.", advice)


def check_sampled(context: Context) -> Iterator[Candidate]:
    """Find the calls to `synchronize` that stack samples saw and no traced step did."""
    if not context.run.on_gpu:
        return
    timing = context.timing
    works = (work for group in context.op_groups for work in group.works)
    traced = {site for work in works for site in (work.site, *work.related)}
    by_line: dict[Site, list[Sampled]] = defaultdict(list)
    for sample in timing.sampled:
        sites = sample.stack.sites
        if sample.stack.calls_synchronize and sites and sites[0] not in traced:
            by_line[sites[0]].append(sample)
    for site, samples in by_line.items():
        cost = timing.share(timing.blocked_s(samples))
        level = severity(cost)
        if level and recurs(samples) and not is_ignored_at(CODE, site):
            finding = Finding(
                code=CODE,
                cause="explicit",
                severity=level,
                op="synchronize",
                cost=cost,
                message="This call waits until the GPU has finished everything queued.",
                advice="Drop it, unless you are timing the GPU.",
                **at(site),
            )
            work = HostWork("host-sync", "explicit", site=site)
            yield Candidate(finding, works=(work,), explains_step=True)


def check_logged_values(context: Context) -> Iterator[Candidate]:
    """Find a framework's own reads of logged values.

    Every framework is asked, since a hand-written loop may use one's loggers.
    """
    for framework in frameworks().values():
        logged = framework.logged_values
        if logged and (finding := _logged_reads(context, framework.packages, logged)):
            yield Candidate(finding, explains_step=finding.severity == "warning")


def _logged_reads(
    context: Context, packages: tuple[str, ...], logged: LoggedValues
) -> Finding | None:
    """These reads are by design, so they are a warning only if nothing else is to blame."""
    timing = context.timing
    reads = [
        sample
        for sample in timing.sampled
        if sample.waits
        and not sample.stack.sites
        and sample.stack.mode == "train"
        and sample.stack.phase in ("step", "callback")
        and sample.stack.library in packages
    ]
    cost = timing.share(timing.blocked_s(reads))
    if cost < LIMITS.warn_cost:
        return None
    for_bar = logged.progress_bar in max(reads, key=lambda sample: sample.hidden_s).stack.owner
    # A logger reads in few steps, unless it is told otherwise. The bar reads in each.
    min_visits = min(timing.steps / 10, MIN_HABIT_VISITS) if for_bar else timing.steps / 10
    if not any(sample.stack.visits > min_visits for sample in reads):
        return None
    blamed = total_cost(c for c in context.candidates if c.works or c.exposed_by_sync)
    unexplained = timing.share(timing.cycle_idle_s) - blamed
    cost = round(max(min(cost, unexplained), 0), 4)
    warn_cost = LIMITS.warn_cost if unexplained >= LIMITS.small_steps_idle else LIMITS.certain_cost
    reader = "progress bar" if for_bar else "logger"
    return Finding(
        code=CODE,
        cause="scalar-read",
        severity="warning" if cost >= warn_cost else "info",
        message=f"Logged values are read from the GPU for the {reader}, so the host waits.",
        advice=logged.progress_bar_advice if for_bar else logged.logger_advice,
        cost=cost,
    )


def _cost_in_collectives(finding: Finding, shares: Mapping[PhaseKind, float]) -> float:
    """All of them: a read of the GPU's result waits for whichever collective is still queued."""
    return sum(shares.values())


RULE = Rule(
    code=CODE,
    causes=("scalar-read", "data-dependent-shape", "explicit"),
    checks=(
        Check(check_traced, Stage.OPS),
        Check(check_sampled, Stage.TIME, "the rule about synchronize"),
        Check(check_logged_values, Stage.REMAINDER, "the rule about logged values"),
    ),
    topic=Topic.PLACEMENT,
    order=50,
    is_settled=when_cost_is_clear,
    only_for_cost=True,
    can_begin_late=True,
    limited_by_input=True,
    cost_in_collectives=_cost_in_collectives,
)
