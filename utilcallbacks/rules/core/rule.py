"""The definition of a rule: the checks that find one code, and the policy for its findings."""

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...analysis.job import JobView
from ...records.findings import Finding
from ...records.job import RankSummary
from ...records.timing import PhaseKind
from .context import Candidate, Context
from .settling import Progress, if_warning

Subject = tuple[Hashable, ...]


class Topic(enum.Enum):
    """The section of the index of findings that a rule is in."""

    PLACEMENT = "Work on the CPU, copies and syncs"
    IDLE_TIME = "Why the GPU waits"
    MEMORY = "Memory"
    HARDWARE = "Hardware and hangs"
    MANY_GPUS = "Many GPUs"
    MONITOR = "The monitor itself"


class Stage(enum.Enum):
    """When a check is run. It sees the candidates of earlier stages, and of earlier rules."""

    # First. A warning here skips the next four stages, since its fix would change all they find.
    DEVICE = enum.auto()
    # However short the run is. `Context.op_groups` is ready.
    OPS = enum.auto()
    # Together with `TIME`, but however short the run is.
    SETTINGS = enum.auto()
    # Once the run is long enough for its time to be judged. `Context.timing` has the costs.
    TIME = enum.auto()
    # After attribution, on a GPU, for the idle time in the step that no candidate explains.
    REMAINDER = enum.auto()
    # Always, and last. Attribution leaves these findings alone.
    RUN = enum.auto()


class Check(NamedTuple):
    """One way to find a rule's code in a run. If it raises, only its own findings are lost."""

    find: Callable[[Context], Iterable[Finding | Candidate]]
    stage: Stage = Stage.RUN
    part: str | None = None  # its name in `monitor-degraded`, if not "the CODE rule"


class JobCheck(NamedTuple):
    """One way to find a rule's code by comparing the ranks of a job."""

    find: Callable[[JobView], Iterable[Finding]]
    part: str | None = None


def by_place(finding: Finding) -> Subject:
    """A subject for each cause, line and layer."""
    return (finding.cause, finding.file, finding.line, finding.layer)


def one_per_run(finding: Finding) -> Subject:
    """One subject, though the cause or the hottest line may shift as evidence grows."""
    return ()


def by_cause_or_message(finding: Finding) -> Subject:
    """A subject for each cause. Findings with no cause are the same if they read the same."""
    return (finding.cause or finding.message,)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One finding code. Only `code` and a check are needed; the defaults suit a plain warning."""

    code: str
    causes: tuple[str, ...] = ()  # that its findings can have, besides None
    checks: tuple[Check, ...] = ()
    job_checks: tuple[JobCheck, ...] = ()
    topic: Topic = Topic.IDLE_TIME
    # Rules run from the lowest order up, which also orders findings of equal severity and cost.
    order: int = 500

    # -- In the log
    # Whether a finding can be logged during the fit. `settling.py` has the usual answers.
    is_settled: Callable[[Finding, Progress], bool] = if_warning
    # What makes two of its findings the same one, later in the fit or on another rank.
    subject: Callable[[Finding], Subject] = by_place
    # It blames one rank, so it is logged again when it blames another.
    blames_one_rank: bool = False
    # It says that a part of the monitor failed, so it has its own line, even when not verbose.
    reports_failure: bool = False

    # -- For `fail_on`
    # Naming the code also means its info findings.
    fails_as_info: bool = False
    # Its cause may be another rule's code, and naming that code also means this finding.
    fails_by_cause: bool = False

    # -- In the report
    # It is what ended the run, so it is ranked before all other warnings.
    ends_run: bool = False
    # A warning means that work ran on the CPU, so the verdict is `mixed`.
    makes_mixed: bool = False

    # -- In attribution
    # It is a finding only for what it costs, so it goes when other causes explain that cost. In
    # a job, it waits until every rank has run long enough for costs to be compared.
    only_for_cost: bool = False
    # With `only_for_cost`, a cost above `mention_cost` that it needs in order to stand.
    min_cost: float = 0
    # It stands for idle time with no known cause, so it never explains why a rank is slow.
    is_fallback: bool = False
    # It can begin in the middle of a run and slow each step from then on.
    can_begin_late: bool = False
    # Fixing it gains nothing while a loader in the background sets the pace.
    limited_by_input: bool = False
    # The part of a finding's cost that is really time in collectives, from their share by phase.
    cost_in_collectives: Callable[[Finding, Mapping[PhaseKind, float]], float] = (
        lambda finding, shares: 0
    )

    # -- In a job
    # Whether one rank's finding still stands once all ranks are in view.
    stands_in_job: Callable[[Finding, RankSummary, JobView], bool] = lambda finding, rank, job: True
    # Ranks with different causes get a finding each, although the subject is the same.
    splits_job_by_cause: bool = False
    # It is held until a roll call of the ranks has said whose it is, and then logged at once.
    needs_roll_call: bool = False

    def part_of(self, check: Check | JobCheck) -> str:
        """The name of one of its checks, as `monitor-degraded` gives it."""
        return check.part or f"the {self.code} rule"
