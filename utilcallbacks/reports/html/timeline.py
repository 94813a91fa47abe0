"""Draws utilization, memory and step time over a run as a Plotly figure.

Plotly reads labels as HTML, so only numbers and fixed words go in, and no text from the record.
The colours suit both a light page and a dark one.
"""

from typing import Any, NamedTuple

from ...analysis.run import Run
from .series import BLUE, GREY, Line, Panel, chart_panels, epoch_markers

_PANEL_PX = 150
_GAP_PX = 44
_MARGIN_PX = {"l": 70, "r": 12, "t": 48, "b": 52}
_GRID = "rgba(133,145,163,0.18)"
_CLEAR = "rgba(0,0,0,0)"

_FONT = {"family": "Inter, system-ui, sans-serif", "size": 12, "color": "#77839a"}
_BACKGROUND = {"paper_bgcolor": _CLEAR, "plot_bgcolor": _CLEAR}
_TOOLBAR = {"bgcolor": _CLEAR, "color": GREY, "activecolor": BLUE}
_X_AXIS_STYLE = {"showgrid": False, "zeroline": False, "ticks": "outside", "tickcolor": GREY}
_Y_AXIS_COLOURS = {"gridcolor": _GRID, "zerolinecolor": _GRID, "tickcolor": _GRID}
_Y_AXIS_STYLE = {"fixedrange": True, "ticks": "outside", "automargin": True, **_Y_AXIS_COLOURS}
_LEGEND_STYLE = {"orientation": "h", "x": 0, "yanchor": "bottom"}
_DOTTED = {"color": GREY, "width": 1, "dash": "dot"}
_MARKER_STYLE = {"type": "line", "yref": "paper", "line": _DOTTED, "opacity": 0.6, "layer": "below"}
_ABOVE_THE_CHART = {"y": 1, "yref": "paper", "xanchor": "left", "yanchor": "bottom"}
_LABEL_STYLE = {"showarrow": False, "font": {"size": 11}, **_ABOVE_THE_CHART}


class _TimeUnit(NamedTuple):
    """A unit of the time axis, for runs that last at least `min_run_s`."""

    name: str
    seconds: int
    min_run_s: int


_TIME_UNITS = (
    _TimeUnit("days", seconds=86400, min_run_s=3 * 86400),
    _TimeUnit("hours", seconds=3600, min_run_s=3 * 3600),
    _TimeUnit("minutes", seconds=60, min_run_s=300),
    _TimeUnit("seconds", seconds=1, min_run_s=0),
)


def timeline(run: Run) -> dict[str, Any] | None:
    """Return the figure's `data` and `layout`, or None if nothing was measured over time."""
    panels = chart_panels(run)
    if not panels:
        return None
    line_ends = (line.points[-1][0] for panel in panels for line in panel.lines)
    end_s = max(run.elapsed_s, *line_ends, 1e-3)
    unit = next(unit for unit in _TIME_UNITS if end_s >= unit.min_run_s)
    markers = epoch_markers(run, end_s)
    marker_xs = [marker.at_s / unit.seconds for marker in markers]
    height_px = len(panels) * (_PANEL_PX + _GAP_PX) - _GAP_PX

    layout = _base_layout(height_px)
    layout["xaxis"] = _x_axis(unit, end_s, below=_axis_number(len(panels) - 1))
    layout["annotations"] = [
        _epoch_label(x, marker.epoch, first=marker is markers[0])
        for x, marker in zip(marker_xs, markers, strict=True)
    ]
    layout["shapes"] = []
    data = []
    for index, panel in enumerate(panels):
        number = _axis_number(index)
        top = 1 - index * (_PANEL_PX + _GAP_PX) / height_px
        bottom = max(top - _PANEL_PX / height_px, 0)
        layout[f"yaxis{number}"] = _y_axis(panel, bottom, top)
        layout["shapes"] += [_epoch_line(x, bottom, top) for x in marker_xs]
        if len(panel.lines) > 1:
            layout["legend"] = {"y": top, **_LEGEND_STYLE}
        data += [_trace(line, panel, f"y{number}", unit) for line in panel.lines]
    return {"data": data, "layout": layout}


def _axis_number(panel_index: int) -> str:
    """Return the suffix of a panel's axis. Plotly calls them y, y2, y3 and so on."""
    return str(panel_index + 1) if panel_index else ""


def _base_layout(panels_px: int) -> dict[str, Any]:
    size = {"height": panels_px + _MARGIN_PX["t"] + _MARGIN_PX["b"], "margin": _MARGIN_PX}
    return {"font": _FONT, "hovermode": "x", "modebar": _TOOLBAR, **size, **_BACKGROUND}


def _x_axis(unit: _TimeUnit, end_s: float, below: str) -> dict[str, Any]:
    title = {"text": f"{unit.name} since the start"}
    span = [0, end_s / unit.seconds]
    return {"title": title, "range": span, "anchor": f"y{below}", **_X_AXIS_STYLE}


def _y_axis(panel: Panel, bottom: float, top: float) -> dict[str, Any]:
    labels = {"title": {"text": panel.title, "standoff": 8}, "ticksuffix": panel.unit}
    scale = {"range": [0, 102], "dtick": 25} if panel.unit == "%" else {"rangemode": "tozero"}
    return {"domain": [bottom, top], **labels, **scale, **_Y_AXIS_STYLE}


def _trace(line: Line, panel: Panel, axis: str, unit: _TimeUnit) -> dict[str, Any]:
    red, green, blue = bytes.fromhex(line.colour[1:])
    xs = [round(at_s / unit.seconds, 5) for at_s, _ in line.points]
    ys = [None if value is None else round(value / panel.divisor, 3) for _, value in line.points]
    style = {
        "line": {"color": line.colour, "width": 1.6, "dash": line.dash},
        "fill": "tozeroy" if line.filled else "none",
        "fillcolor": f"rgba({red},{green},{blue},0.14)",
    }
    labels = {
        "name": line.name,
        "showlegend": len(panel.lines) > 1,
        "hovertemplate": f"%{{y:,.1f}}{panel.unit}",
    }
    return {"type": "scatter", "mode": "lines", "yaxis": axis, "x": xs, "y": ys, **style, **labels}


def _epoch_line(x: float, bottom: float, top: float) -> dict[str, Any]:
    return {"x0": x, "x1": x, "y0": bottom, "y1": top, **_MARKER_STYLE}


def _epoch_label(x: float, epoch: int, first: bool) -> dict[str, Any]:
    return {"x": x, "text": f"epoch {epoch:,}" if first else f"{epoch:,}", **_LABEL_STYLE}
