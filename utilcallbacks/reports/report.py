"""`RunReport`, which `monitor.report` and `utilcallbacks.load` give."""

from typing import Any

import msgspec
from typing_extensions import override

from ..outputs import text
from ..outputs.layout import plain, wrap
from .notebook import fragment
from .results import RunResults


class RunReport(RunResults):
    """The results of one run: where it ran, what slowed it down, and what to change.

    Get one from `monitor.report`, during training or after it, or from `utilcallbacks.load`. It is
    a snapshot, so ask the monitor again for a newer one. At the end of a notebook cell it is shown
    as tables, and `utilcallbacks.reports.html.page` makes a page with charts. Two reports are equal
    if their `to_dict()` results are.

    Example:
        ```python
        report = monitor.report  # or utilcallbacks.load("runs/")
        print(report)  # the findings and the verdict, as in the log
        assert report.verdict.ran_on == "gpu"
        for finding in report.findings:
            print(finding.code, finding.file, finding.line, finding.cost)
        ```

    Attributes:
        name (str | None): The monitor's `name` option.
        task (str): The call that ran: "fit", "validate", "test", "evaluate" or "predict".
        verdict (Verdict): Where the run trained, and what slowed it down most.
        findings (list[Finding]): Warnings first, then by cost.
        epochs (list[EpochReport]): The metrics of each finished epoch.
        time (TimeSplit): Where the time went. `steady_s` is the training time without the warm-up
            (`warm_up_s`), compiling (`compile_s`) and tracing (`traced_s`). Two dicts divide it
            among the parts of the loop, as shares from 0 to 1: `host` has where the training thread
            was, and `gpu_wait` has where it was while the GPU was idle. For `light_s` of the time,
            steps were only counted, and the shares are extrapolated.
        idle (list[IdleShare]): Where the GPU was idle, largest first. Each entry has a place in
            `where`, its `share` of the whole run, and the `code` of the finding that explains it,
            or None. The shares add up to the GPU's idle share. The list is empty if that is not
            known.
        memory (MemorySplit): What held the GPU's memory at its peak after warm-up: `weights_mib`,
            `gradients_mib`, `optimizer_mib` and `activations_mib`, with `headroom_mib` to spare.
            Each is None if the framework cannot tell. If `activations_is_bound` is true, they took
            at least that much, and if `is_bound` is, the headroom was at most that much.
        peak_is_lower_bound (bool): Whether the true peak of GPU memory may be above the reported
            one.
        ops_not_counted (str | None): What the share of ops on the GPU leaves out, such as
            "compiled code".
        outcome (str): "finished", "failed", "interrupted", or "unfinished" for a run that is still
            going or was killed.
        ranks (list[RankReport]): An entry for each process of a distributed job. It is empty for a
            single process.
        path (Path | None): The record, if one was written.
    """

    def to_dict(self) -> dict[str, Any]:
        """Returns the attributes, except `path`, as plain data for `json.dumps`."""
        names = ("verdict", "epochs", "findings", "time", "idle", "memory", "outcome", "ranks")
        marks = ("name", "task", "peak_is_lower_bound", "ops_not_counted")
        return {name: msgspec.to_builtins(getattr(self, name)) for name in (*names, *marks)}

    @override
    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunReport) and self.to_dict() == other.to_dict()

    @override
    def __str__(self) -> str:
        verdict = text.verdict_lines(self.verdict, self.findings, self.idle, self.memory)
        return wrap("\n".join([*map(text.finding_lines, self.findings), verdict]))

    @override
    def __repr__(self) -> str:
        return f"<RunReport: {plain(self.verdict.summary)}>"

    def _repr_html_(self) -> str:
        """Jupyter calls this to show the report."""
        return fragment(self)
