"""The equations of a JAX program: how many compute, and which run on the host."""

import math
import re
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import msgspec

from ...records.ops import HostWork
from ...runtime.sites import Sources
from ..keras_model import LayerNames
from . import private

Frame = tuple[str, int, str]  # file, line and function

CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback", "debug_print"})
_VIEWS = frozenset(
    {
        "reshape",
        "squeeze",
        "expand_dims",
        "broadcast_in_dim",
        "copy",
        "copy_p",
        "device_put",
        "stop_gradient",
        "name",
        "sharding_constraint",
        "random_wrap",
        "random_unwrap",
    }
)
_STARTS = ("fit", "evaluate", "trace_to_jaxpr", "trace_to_jaxpr_dynamic")


class Program:
    """Adds up one step."""

    def __init__(self, sources: Sources, names: LayerNames) -> None:
        self._sources = sources
        self._names = names
        self._work: dict[object, HostWork] = {}
        # By the id of a jaxpr with no host work, which is held too: its device and float64 ops.
        self._counted: dict[int, tuple[Any, int, int]] = {}
        self.device_ops = self.host_ops = self.float64_ops = 0

    def work(self, on_gpu: bool) -> tuple[HostWork, ...]:
        """Without a GPU only callbacks matter: they will stall one."""
        found = (work for work in self._work.values() if on_gpu or work.cause == "host-callback")
        return tuple(
            msgspec.structs.replace(work, from_gpu=on_gpu and work.down_bytes > 0) for work in found
        )

    def add(self, jaxpr: Any, outer: tuple[Any, ...] = ()) -> None:
        """Take in a jaxpr, which the equations `outer` lead to."""
        for equation in _live(getattr(jaxpr, "jaxpr", jaxpr)):
            name = equation.primitive.name
            chain = (*outer, equation)
            inner = list(_inner(equation.params.values()))
            if name in CALLBACKS:
                self._add_equation("host-callback", chain)
            elif inner and not name.startswith(("scatter", "reduce", "select_and")):
                for called in inner:
                    self._add_called(called, chain)
            elif name in _VIEWS:
                continue
            elif any(map(private.computes_on_host, chain)):
                self._add_equation("pinned", chain)
            else:
                self.device_ops += 1
                dtypes = (getattr(output.aval, "dtype", None) for output in equation.outvars)
                self.float64_ops += "float64" in map(str, dtypes)

    def _add_called(self, jaxpr: Any, chain: tuple[Any, ...]) -> None:
        """JAX traces a jitted function once however often it is called, and it is read once."""
        on_host = any(map(private.computes_on_host, chain))
        if id(jaxpr) in self._counted and not on_host:
            _, device_ops, float64_ops = self._counted[id(jaxpr)]
            self.device_ops += device_ops
            self.float64_ops += float64_ops
            return
        host_ops = self.host_ops
        device_ops = self.device_ops
        float64_ops = self.float64_ops
        self.add(jaxpr, chain)
        if self.host_ops == host_ops and not on_host:
            added = self.device_ops - device_ops, self.float64_ops - float64_ops
            self._counted[id(jaxpr)] = (jaxpr, *added)

    def add_call(self, name: str, frame: FrameType | None, inputs: Any, outputs: Any) -> None:
        """Take in a callback as an eager step makes it."""
        layer = self._names.in_stack(frame)
        frames = []
        while frame is not None:
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        work = self._host_work("host-callback", name, _within(frames), layer, inputs, outputs or ())
        self._work.setdefault(work.key, work)

    def _add_equation(self, cause: str, chain: tuple[Any, ...]) -> None:
        self.host_ops += 1
        equation = chain[-1]
        frames = [frame for link in reversed(chain) for frame in _within(private.frames(link))]
        # A transformation wraps the scopes inside it, as in "transpose(jvp(model))/dense".
        scopes = re.sub(r"\w+\(|\)", "", "/".join(map(private.scopes, chain))).split("/")
        inputs, outputs = ([v.aval for v in part] for part in (equation.invars, equation.outvars))
        layer = self._names.in_scope(scopes)
        work = self._host_work(cause, equation.primitive.name, frames, layer, inputs, outputs)
        if same := self._work.get(work.key):
            work = msgspec.structs.replace(
                same,
                count=same.count + 1,
                elements=max(same.elements, work.elements),
                down_bytes=same.down_bytes + work.down_bytes,
                up_bytes=same.up_bytes + work.up_bytes,
            )
        self._work[work.key] = work

    def _host_work(
        self,
        cause: str,
        op: str,
        frames: list[Frame],
        layer: str | None,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> HostWork:
        packages = [self._sources.library(file) for file, _, _ in frames]
        site = self._sources.site(*frames[packages.index(None)]) if None in packages else None
        asker = next((p for p in packages if p not in ("jax", "python", "utilcallbacks")), "jax")
        return HostWork(
            "cpu-op",
            cause,
            op=op,
            site=site,
            layer=layer,
            library=None if site or layer else asker,
            elements=max(map(_elements, (*inputs, *outputs)), default=0),
            down_bytes=sum(map(_bytes, inputs)),
            up_bytes=sum(map(_bytes, outputs)),
        )


def _within(frames: list[Frame]) -> list[Frame]:
    """The inner part of a stack, up to where the step or the traced function starts."""
    for index, (file, _, function) in enumerate(frames):
        if function in _STARTS and ("jax" in file or "keras" in file):
            return frames[:index]
    return frames


def _live(jaxpr: Any) -> list[Any]:
    """The equations that are left once XLA drops those whose results go unused."""
    needed = set(map(id, jaxpr.outvars))
    live = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            live.append(equation)
    return live[::-1]


def _inner(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _inner(value)
        elif hasattr(value, "eqns"):
            yield value


def _elements(value: Any) -> int:
    return int(math.prod(getattr(value, "shape", ())))


def _bytes(value: Any) -> int:
    return _elements(value) * int(getattr(getattr(value, "dtype", None), "itemsize", 0))
