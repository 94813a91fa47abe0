"""Groups a step's events into flows: the ops that share CPU data, and so have one cause."""

from collections import defaultdict, deque
from collections.abc import Sequence

from ....analysis.ignoring import is_ignored_at
from ....records.base import Site
from .events import Event, Operand

_MAX_WAITING = 64  # downloads that may yet turn out to be round trips


class _Groups:
    """Disjoint sets of event indices."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def root(self, index: int) -> int:
        while self._parents[index] != index:
            grandparent = self._parents[self._parents[index]]
            self._parents[index] = grandparent  # which halves the path for the next search
            index = grandparent
        return index

    def join(self, first: int, second: int) -> None:
        self._parents[self.root(second)] = self.root(first)


def group_into_flows(events: Sequence[Event]) -> list[list[Event]]:
    """Return the flows. Each event is in exactly one, in the order of the step."""
    groups = _Groups(len(events))
    _join_by_memory(events, groups)
    _join_round_trips(events, groups)
    _join_by_line(events, groups)
    found: dict[int, list[Event]] = defaultdict(list)
    for index, event in enumerate(events):
        found[groups.root(index)].append(event)
    return list(found.values())


def _join_by_memory(events: Sequence[Event], groups: _Groups) -> None:
    """Join the events that use the same CPU memory, and each backward op with its forward op."""
    first_use: dict[int, int] = {}
    for index, event in enumerate(events):
        if event.forward is not None:
            groups.join(event.forward, index)
        shared = [o for o in event.inputs if o.memory in first_use or _links_its_uses(o)]
        for operand in (*shared, *event.outputs):
            in_batch = operand.holder is not None and operand.holder.kind == "batch"
            if not operand.on_gpu and operand.elements and not in_batch:
                groups.join(first_use.setdefault(operand.memory, index), index)


def _links_its_uses(operand: Operand) -> bool:
    """Whether ops that share this input belong together.

    One constant number may serve ops that have nothing else in common.
    """
    # One constant number may serve ops that have nothing else in common.
    return operand.elements > 1 or operand.holder is not None


def _join_round_trips(events: Sequence[Event], groups: _Groups) -> None:
    """Join each download with the new host data that follows it, as NumPy's work is not seen."""
    uploaded = {
        groups.root(index)
        for index, event in enumerate(events)
        if event.kind == "upload" and event.forward is None
    }
    waiting: deque[int] = deque(maxlen=_MAX_WAITING)
    last_result: int | None = None
    for index, event in enumerate(events):
        goes_up = groups.root(index) in uploaded
        if event.kind == "download" and event.elements > 1 and not goes_up:
            waiting.append(index)
        elif _is_new_data(event) and (event.elements > 1 or goes_up):
            near = [download for download in waiting if _is_result_of(event, events[download])]
            for download in near:
                waiting.remove(download)
            if not near and last_result is not None and _in_a_row(events[last_result], event):
                near = [last_result]  # a second result of the same work
            for other in near:
                groups.join(other, index)
                last_result = index


def _is_new_data(event: Event) -> bool:
    """Whether the event makes a tensor from a list or an array that the step computed."""
    lasting = event.content is not None and event.content.lasting
    return event.op == "lift_fresh" and not lasting and not event.outputs[0].holder


def _is_result_of(new: Event, download: Event) -> bool:
    """Whether the new data is likely to be the result of work on this download."""
    if new.elements <= 1:
        return _in_a_row(download, new)
    alike = new.elements == download.elements and new.caller.layer == download.caller.layer
    return new.gpu_ops == download.gpu_ops or alike or _same_function(download, new)


def _join_by_line(events: Sequence[Event], groups: _Groups) -> None:
    """Join the events of one line, however often it runs, and downloads in a row."""
    by_line: dict[tuple[str, int], int] = {}
    previous: int | None = None
    for index, event in enumerate(events):
        site = event.caller.site
        if event.caller.role != "user" or site is None or event.elements <= 1:
            continue
        if event.kind in ("download", "cpu"):
            groups.join(by_line.setdefault((site.file, site.line), index), index)
        if event.kind == "download" and not _is_ignored(site):
            if previous is not None and _in_a_row(events[previous], event):
                groups.join(previous, index)
            previous = index


def _is_ignored(site: Site) -> bool:
    """Whether the line's ignore comment covers a finding that a download could lead to."""
    return any(is_ignored_at(code, site) for code in ("host-transfer", "cpu-op", "cpu-tensor"))


def _in_a_row(first: Event, second: Event) -> bool:
    """Whether two events are in the same function, with no GPU op between them."""
    return first.gpu_ops == second.gpu_ops and _same_function(first, second)


def _same_function(first: Event, second: Event) -> bool:
    one = first.caller
    other = second.caller
    if one.site is None or other.site is None or one.role != other.role:
        return False
    return (one.site.file, one.site.function) == (other.site.file, other.site.function)
