"""Fills in the template of the HTML page."""

import itertools
from importlib import resources
from typing import Any

from ..._version import __version__
from ...outputs import text
from ...outputs.layout import plain
from ...records import units
from ...records.events import Epoch, busy_pct
from .. import display
from ..report import RunReport
from ..run_metrics import FORMATS, format_metric
from .timeline import timeline

# Together with the chart's own bounds, these keep the page of any run under 10 MB.
_MAX_FINDINGS = 300
_MAX_EPOCH_ROWS = 200
_MAX_RANK_ROWS = 4096
_MAX_LAYER_ROWS = 200
_MAX_CHARACTERS = 2000

_EPOCH_METRICS = (
    "util_pct",
    "step_ms",
    "input_wait_pct",
    "mem_peak_mib",
    "mem_reserved_mib",
    "mem_device_mib",
    "weights_on_gpu_pct",
    "ops_on_gpu_pct",
)
_RAN_ON_LABELS = {
    "gpu": "On the GPU",
    "mixed": "Partly on the CPU",
    "cpu": "On the CPU",
    "unknown": "Placement not seen",
}


class MissingExtraError(ImportError):
    """An `ImportError` that `page` raises if Jinja2 or Plotly is not installed."""


def page(report: RunReport) -> str:
    """Returns a report as a complete HTML document.

    The page shows the verdict, the findings, charts of utilization, memory and step time, where the
    time went, placement by layer, and tables of ranks and epochs. Plotly's script is inside it, so
    it needs no network. It stays under 10 MB however long the run was.
    `utilcallbacks report PATH --html FILE` writes the same page.

    Example:
        ```python
        from utilcallbacks.reports.html import page

        Path("report.html").write_text(page(monitor.report), encoding="utf-8")
        ```

    Args:
        report: A report from `monitor.report` or `utilcallbacks.load`.

    Raises:
        MissingExtraError: Plotly or Jinja2 is missing. The package's `report` extra has both.
    """
    try:
        import jinja2
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise MissingExtraError(
            "The HTML report needs Plotly and Jinja2: pip install plotly jinja2"
        ) from error
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_sanitize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    chart = timeline(report.run)
    placement = report.run.worst_placement
    layers = placement.layers if placement else ()
    return environment.from_string(_read_asset("page.html")).render(
        report=report,
        display=display,
        units=units,
        where=text.where,
        version=__version__,
        place=_RAN_ON_LABELS[report.verdict.ran_on],
        warnings=sum(finding.severity == "warning" for finding in report.findings),
        findings=report.findings[:_MAX_FINDINGS],
        chart=chart,
        placement=placement,
        # Those with weights on the CPU come first, and the rest keep the model's order.
        layers=sorted(layers, key=lambda layer: not layer.cpu_bytes)[:_MAX_LAYER_ROWS],
        largest=max((layer.gpu_bytes + layer.cpu_bytes for layer in layers), default=0) or 1,
        strays=placement.strays[:_MAX_LAYER_ROWS] if placement else (),
        ranks=report.ranks[:_MAX_RANK_ROWS],
        flagged=_warnings_by_rank(report),
        epochs=_epoch_table(report),
        style=_read_asset("page.css"),
        plotly=get_plotlyjs() if chart else "",
    )


def _warnings_by_rank(report: RunReport) -> dict[int, list[str]]:
    """Return, for each rank, the codes of the warnings that are not about all ranks."""
    codes: dict[int, list[str]] = {}
    for finding in report.findings:
        if finding.severity == "warning" and len(finding.ranks or ()) < len(report.ranks):
            for rank in finding.ranks or ():
                codes[rank] = list(dict.fromkeys([*codes.get(rank, ()), finding.code]))
    return codes


def _epoch_table(report: RunReport) -> dict[str, Any]:
    """Return the table of the first and last epochs, with the metrics that any of them has."""
    epochs = list(itertools.islice(report.run.epochs, len(report.epochs)))
    half = _MAX_EPOCH_ROWS // 2
    shown = epochs if len(epochs) <= _MAX_EPOCH_ROWS else epochs[:half] + epochs[-half:]
    names = [
        name for name in _EPOCH_METRICS if any(_value(epoch, name) is not None for epoch in shown)
    ]
    rows = []
    for epoch in shown:
        cells = [
            format_metric(
                name,
                _value(epoch, name),
                peak_is_lower_bound=epoch.peak_is_lower_bound,
                ops_not_counted=report.ops_not_counted,
                util_is_estimate=epoch.metrics.get("gpu/util_pct") is None,
            )
            for name in names
        ]
        rows.append([f"{epoch.epoch:,}", *cells])
    return {
        "head": ["Epoch", *(FORMATS[name].label for name in names)],
        "rows": rows,
        "left_out": len(epochs) - len(shown),
        "gap_after": half,
    }


def _value(epoch: Epoch, name: str) -> float | None:
    return busy_pct(epoch.metrics) if name == "util_pct" else epoch.metrics.get(f"gpu/{name}")


def _sanitize(value: object) -> object:
    """Shorten a string for the page, and escape its control characters and undecodable bytes."""
    if not isinstance(value, str) or hasattr(value, "__html__"):
        return value
    short = value if len(value) <= _MAX_CHARACTERS else f"{value[:_MAX_CHARACTERS]}…"
    return plain(short)


def _read_asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
