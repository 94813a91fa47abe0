"""The whole page: one file that needs no network."""

from importlib import resources
from typing import Any

from ..._version import __version__
from ...outputs import text
from ...records import units
from .. import display
from ..figures import LABELS, written
from ..report import RunReport
from .timeline import timeline

# Together with the chart's own bounds, these keep the page of any run under 10 MB.
_MAX_FINDINGS = 300
_MAX_EPOCH_ROWS = 200
_MAX_RANK_ROWS = 4096
_MAX_LAYER_ROWS = 200
_MAX_CHARACTERS = 2000

_EPOCH_FIGURES = (
    "util_pct",
    "step_ms",
    "input_wait_pct",
    "mem_peak_mib",
    "mem_reserved_mib",
    "mem_device_mib",
    "weights_on_gpu_pct",
    "ops_on_gpu_pct",
)
_PLACES = {
    "gpu": "On the GPU",
    "mixed": "Partly on the CPU",
    "cpu": "On the CPU",
    "unknown": "Placement not seen",
}


class MissingExtraError(ImportError):
    """Jinja2 or Plotly is not installed."""


def page(report: RunReport) -> str:
    """The report as a whole HTML document, with Plotly's script inside it."""
    try:
        import jinja2
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise MissingExtraError(
            "The HTML report needs Plotly and Jinja2: pip install 'utilcallbacks[report]'"
        ) from error
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_readable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    chart = timeline(report.run)
    placement = report.run.worst_placement
    layers = placement.layers if placement else ()
    return environment.from_string(_asset("page.html")).render(
        report=report,
        display=display,
        units=units,
        where=text.where,
        version=__version__,
        place=_PLACES[report.verdict.ran_on],
        warnings=sum(finding.severity == "warning" for finding in report.findings),
        findings=report.findings[:_MAX_FINDINGS],
        chart=chart,
        placement=placement,
        # Those with weights on the CPU come first, and the rest keep the model's order.
        layers=sorted(layers, key=lambda layer: not layer.cpu_bytes)[:_MAX_LAYER_ROWS],
        largest=max((layer.gpu_bytes + layer.cpu_bytes for layer in layers), default=0) or 1,
        strays=placement.strays[:_MAX_LAYER_ROWS] if placement else (),
        ranks=report.ranks[:_MAX_RANK_ROWS],
        flagged=_flagged(report),
        epochs=_epoch_table(report),
        style=_asset("page.css"),
        plotly=get_plotlyjs() if chart else "",
    )


def _flagged(report: RunReport) -> dict[int, list[str]]:
    """The codes of the warnings that single a rank out."""
    codes: dict[int, list[str]] = {}
    for finding in report.findings:
        if finding.severity == "warning" and len(finding.ranks or ()) < len(report.ranks):
            for rank in finding.ranks or ():
                codes[rank] = list(dict.fromkeys([*codes.get(rank, ()), finding.code]))
    return codes


def _epoch_table(report: RunReport) -> dict[str, Any]:
    """The first and last epochs, under the figures that any of them has."""
    epochs = report.epochs
    half = _MAX_EPOCH_ROWS // 2
    shown = epochs if len(epochs) <= _MAX_EPOCH_ROWS else epochs[:half] + epochs[-half:]
    names = [n for n in _EPOCH_FIGURES if any(e.metrics.get(f"gpu/{n}") is not None for e in shown)]
    return {
        "head": ["Epoch", *(LABELS[name][0] for name in names)],
        "rows": [
            [f"{epoch.epoch:,}", *(written(n, epoch.metrics.get(f"gpu/{n}")) for n in names)]
            for epoch in shown
        ],
        "left_out": len(epochs) - len(shown),
        "gap_after": half,
    }


def _readable(value: object) -> object:
    """Every text on the page: no control characters, no undecodable bytes of a path, no flood."""
    if not isinstance(value, str) or hasattr(value, "__html__"):
        return value
    short = value if len(value) <= _MAX_CHARACTERS else f"{value[:_MAX_CHARACTERS]}…"
    return text.plain(short)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
