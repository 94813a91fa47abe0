"""Utilization, memory and step time over the run, as a Plotly figure.

Plotly reads labels as HTML, so only numbers and fixed words go in: no text from the record.
The number of points is bounded, whatever the length of the run.
"""

import math
from collections.abc import Callable, Iterable
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from ...analysis.run import Run
from ...records.units import MIB

_MAX_EPOCH_POINTS = 1000
_MAX_MARKS = 20
_PANEL_PX = 150
_GAP_PX = 44
_MARGIN_PX = 100
_BLUE = "#2f6fed"
_TEAL = "#0d9488"
_VIOLET = "#8b5cf6"
_GREY = "#8591a3"
_GRID = "rgba(133,145,163,0.18)"
_TIME_UNITS = ((3 * 86400, 86400, "days"), (3 * 3600, 3600, "hours"), (300, 60, "minutes"))

Points = list[tuple[float, float | None]]  # seconds since the start, and a value

# What a stretch of epochs is drawn as: a rate is averaged, and memory keeps its peak.
_BY_EPOCH: dict[str, Callable[[list[float]], float]] = {
    "gpu/util_pct": fmean,
    "gpu/step_ms": fmean,
    "gpu/mem_peak_mib": max,
    "gpu/mem_reserved_mib": max,
    "gpu/mem_device_mib": max,
}


class _Line(NamedTuple):
    name: str
    points: Points
    colour: str
    filled: bool = False
    dash: str = "solid"


class _Panel(NamedTuple):
    title: str
    unit: str
    lines: list[_Line]
    divisor: float = 1


def timeline(run: Run) -> dict[str, Any] | None:
    """None when nothing was measured over time."""
    panels = [panel for panel in _panels(run) if panel.lines]
    if not panels:
        return None
    end_s = max(run.elapsed_s, *(line.points[-1][0] for p in panels for line in p.lines), 1e-3)
    per, unit = next(
        ((n, name) for least, n, name in _TIME_UNITS if end_s >= least), (1, "seconds")
    )
    inner = len(panels) * (_PANEL_PX + _GAP_PX) - _GAP_PX
    marks = _marks(run, end_s)
    layout = _layout(
        inner, {"title": {"text": f"{unit} since the start"}, "range": [0, end_s / per]}
    )
    layout["xaxis"]["anchor"] = _axis(len(panels) - 1)
    layout["shapes"] = []
    layout["annotations"] = []
    data = []
    for index, panel in enumerate(panels):
        top = 1 - index * (_PANEL_PX + _GAP_PX) / inner
        bottom = max(top - _PANEL_PX / inner, 0)
        scale = {"range": [0, 102], "dtick": 25} if panel.unit == "%" else {"rangemode": "tozero"}
        layout[_axis(index).replace("y", "yaxis")] = {
            "domain": [bottom, top],
            "title": {"text": panel.title, "standoff": 8},
            "ticksuffix": panel.unit,
            "gridcolor": _GRID,
            "zerolinecolor": _GRID,
            "fixedrange": True,
            "ticks": "outside",
            "tickcolor": _GRID,
            "automargin": True,
            **scale,
        }
        data += [_trace(line, panel, _axis(index), per) for line in panel.lines]
        layout["shapes"] += [_mark(at_s / per, bottom, top) for at_s, _ in marks]
        if len(panel.lines) > 1:
            layout["legend"] = {"orientation": "h", "x": 0, "y": top, "yanchor": "bottom"}
    layout["annotations"] = [
        _label(at_s / per, f"{number:,}" if index else f"epoch {number:,}")
        for index, (at_s, number) in enumerate(marks)
    ]
    return {"data": data, "layout": layout}


def _panels(run: Run) -> list[_Panel]:
    moments = run.chart.moments()
    by_epoch = _by_epoch(run)

    def series(field: str, key: str) -> Points:
        """From the samples, or from the epochs of a run that has too few."""
        sampled = [(moment.at_s, getattr(moment, field)) for moment in moments]
        return sampled if sum(value is not None for _, value in sampled) > 1 else by_epoch[key]

    memory = _known(
        _Line("in use", series("in_use_mib", "gpu/mem_peak_mib"), _TEAL, filled=True),
        _Line("reserved", by_epoch["gpu/mem_reserved_mib"], _VIOLET, dash="dash"),
        _Line("whole card", series("device_mib", "gpu/mem_device_mib"), _GREY),
    )
    most = max((value or 0 for line in memory for _, value in line.points), default=0)
    # On a nearly empty card, the line of its capacity would flatten the others.
    if run.capacity and most >= run.capacity / MIB / 4:
        level: Points = [(0, run.capacity / MIB), (run.elapsed_s, run.capacity / MIB)]
        memory.append(_Line("capacity", level, "#dc2626", dash="dot"))
    busy = _known(_Line("GPU busy", series("util_pct", "gpu/util_pct"), _BLUE, filled=True))
    unit, divisor = (" GiB", 1024) if most >= 2048 else (" MiB", 1)
    return [
        _Panel("GPU busy", "%", busy),
        _Panel("Memory", unit, memory, divisor),
        _Panel("Step time", " ms", _known(_Line("step", by_epoch["gpu/step_ms"], _BLUE))),
    ]


def _known(*lines: _Line) -> list[_Line]:
    return [line for line in lines if any(value is not None for _, value in line.points)]


def _by_epoch(run: Run) -> dict[str, Points]:
    """An epoch's figure holds from its start to its end."""
    series: dict[str, Points] = {key: [] for key in _BY_EPOCH}
    epochs = iter(run.epochs)
    start_s = 0.0
    while group := list(islice(epochs, math.ceil(len(run.epochs) / _MAX_EPOCH_POINTS))):
        for key, combine in _BY_EPOCH.items():
            values = [v for epoch in group if (v := epoch.metrics.get(key)) is not None]
            value = combine(values) if values else None
            series[key] += [(start_s, value), (group[-1].end_s, value)]
        start_s = group[-1].end_s
    return series


def _marks(run: Run, end_s: float) -> list[tuple[float, int]]:
    """Where epochs begin: all of a few, or every 2nd, 5th, 10th and so on, never crowded."""
    stride = next(n for n in _round_numbers() if len(run.epochs) <= n * _MAX_MARKS)
    marks: list[tuple[float, int]] = []
    start_s = 0.0
    for row, epoch in enumerate(run.epochs):
        room = end_s / (2 * _MAX_MARKS) * (2.5 if len(marks) == 1 else 1)  # the first has a word
        if row % stride == 0 and (not marks or start_s - marks[-1][0] >= room):
            marks.append((start_s, epoch.epoch))
        start_s = epoch.end_s
    return marks


def _round_numbers() -> Iterable[int]:
    return (digit * 10**power for power in range(19) for digit in (1, 2, 5))


def _axis(index: int) -> str:
    return f"y{index + 1}" if index else "y"


def _trace(line: _Line, panel: _Panel, axis: str, per: float) -> dict[str, Any]:
    red, green, blue = bytes.fromhex(line.colour[1:])
    return {
        "type": "scatter",
        "mode": "lines",
        "name": line.name,
        "yaxis": axis,
        "x": [round(at_s / per, 5) for at_s, _ in line.points],
        "y": [None if v is None else round(v / panel.divisor, 3) for _, v in line.points],
        "line": {"color": line.colour, "width": 1.6, "dash": line.dash},
        "fill": "tozeroy" if line.filled else "none",
        "fillcolor": f"rgba({red},{green},{blue},0.14)",
        "showlegend": len(panel.lines) > 1,
        "hovertemplate": f"%{{y:,.1f}}{panel.unit}",
    }


def _mark(x: float, bottom: float, top: float) -> dict[str, Any]:
    return {
        "type": "line",
        "x0": x,
        "x1": x,
        "yref": "paper",
        "y0": bottom,
        "y1": top,
        "line": {"color": _GREY, "width": 1, "dash": "dot"},
        "opacity": 0.6,
        "layer": "below",
    }


def _label(x: float, words: str) -> dict[str, Any]:
    return {
        "x": x,
        "y": 1,
        "yref": "paper",
        "text": words,
        "showarrow": False,
        "xanchor": "left",
        "yanchor": "bottom",
        "font": {"size": 11},
    }


def _layout(inner_px: int, x_axis: dict[str, Any]) -> dict[str, Any]:
    """Its colours suit a light page and a dark one."""
    return {
        "height": inner_px + _MARGIN_PX,
        "margin": {"l": 70, "r": 12, "t": 48, "b": _MARGIN_PX - 48},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": "#77839a"},
        "hovermode": "x",
        "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": _GREY, "activecolor": _BLUE},
        "xaxis": {
            "showgrid": False,
            "zeroline": False,
            "ticks": "outside",
            "tickcolor": _GREY,
            **x_axis,
        },
    }
