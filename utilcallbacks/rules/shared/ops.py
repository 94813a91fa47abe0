"""Turns a group of host work into a candidate, for the four rules about ops."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...analysis.op_groups import OCCASIONAL_RATE, OpGroup, rate_of
from ...records.findings import Finding, at
from ...records.ops import BY_DESIGN
from ...records.units import size
from ..core.context import Candidate, Context

# Work in this share of traced steps is in every step: one that was cut short may lack it.
MIN_EVERY_STEP_RATE = 0.9
TENSOR_NOUNS = {
    "weight": "weights",
    "buffer": "buffers",
    "optimizer-state": "optimizer state",
    "metric-state": "metric state",
}
# What the idle ledger calls the causes that have no line.
_NAMES: dict[str | None, str] = {"offload": "offloading", "device-map": "device_map"}
WRITTEN_TO_CPU_ADVICE = (
    "Create the tensor that the results are written to on the input's device (device=x.device)."
)


class Wording(NamedTuple):
    """A finding's message and advice."""

    message: str
    advice: str | None


def groups_of(context: Context, code: str) -> list[OpGroup]:
    """The groups with this code that no comment drops."""
    return [group for group in context.op_groups if group.code == code and not group.is_ignored]


def work_candidates(
    context: Context, code: str, describe: Callable[[OpGroup], Wording]
) -> Iterator[Candidate]:
    """A candidate for each group with this code whose cause is work in a traced step."""
    for group in groups_of(context, code):
        if group.strays:
            continue
        work = group.works[0]
        message, advice = describe(group)
        if work.library and work.cause != "offload":
            message = f"Inside {work.library}: {message}"
        if work.library and work.cause != "offload" and not work.fell_back:
            cure = library_cure(work.library) if code == "host-sync" else None
            advice = cure or (
                f"Call that part of {work.library} less often, or replace it with one that stays "
                "on the GPU."
            )
        finding = Finding(
            code=code,
            cause=work.cause,
            severity=group.severity,
            message=message,
            advice=advice,
            layer=work.layer,
            op=work.op,
            cost=group.cost,
            # These are timed apart from the step, and without the copies of their results.
            cost_is_lower_bound=work.cause in BY_DESIGN and group.cost is not None,
            **at(work.site),
        )
        yield Candidate(finding, works=group.works, name=_NAMES.get(work.cause), explains_step=True)


def library_cure(library: str) -> str | None:
    """The library's own way to stop it waiting for the GPU, if it has one."""
    if library == "torchmetrics":
        return (
            'Create the metric with validate_args=False, or with nan_strategy="disable" if it is '
            "an aggregator such as MeanMetric: its checks of the inputs read from the GPU. Call "
            "update() in the step, and compute() once an epoch."
        )
    return None


def stray_candidate(group: OpGroup, cause: str, layer: str | None, wording: Wording) -> Candidate:
    """The candidate for a group whose cause is tensors on the CPU, at a line that uses them."""
    use = next((work for work in group.works if work.site), None)
    finding = Finding(
        code=group.code,
        cause=cause,
        severity=group.severity,
        message=wording.message,
        advice=wording.advice,
        layer=layer or None,
        op=use.op if use else None,
        cost=group.cost,
        **at(use.site if use else None),
    )
    return Candidate(finding, works=group.works, name=_NAMES.get(cause), explains_step=True)


def in_which_steps(group: OpGroup) -> str:
    """The steps that have the group's cause, as in "in every step"."""
    seen = group.seen[0]
    step = "validation step" if seen.modes == {"validation"} else "step"
    if not seen.recurs:
        return f"in an occasional {step}"
    is_measured = seen.work.calls_per_step is not None
    if seen.work.in_branch and not is_measured:
        return f"in each {step} that takes its branch"
    rate = rate_of(seen)
    if rate <= OCCASIONAL_RATE:
        return f"in about one {step} of {1 / rate:,.0f}"
    if rate >= MIN_EVERY_STEP_RATE:
        return f"in every {step}"
    return f"in about {round(rate, 1):.0%} of the {step}s" if is_measured else f"in many {step}s"


def how_often(group: OpGroup) -> str:
    """How often the group's cause happens, as in "3 times in every step"."""
    work = group.works[0]
    count = work.count if work.calls_per_step is None else round(work.calls_per_step)
    return f"{count:,} times {in_which_steps(group)}" if count > 1 else in_which_steps(group)


def with_copies(down_bytes: int, up_bytes: int) -> str:
    """A clause about the bytes that are copied, starting with its comma. Empty if none are."""
    if down_bytes and up_bytes:
        up = "back" if size(down_bytes) == size(up_bytes) else f"{size(up_bytes)} up"
        return f", with {size(down_bytes)} copied down and {up}"
    if down_bytes:
        return f", with {size(down_bytes)} copied down"
    return f", with {size(up_bytes)} copied up" if up_bytes else ""
