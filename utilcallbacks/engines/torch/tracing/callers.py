"""Whose code asked for an op: the first frame outwards that does more than pass the call on."""

import re
from collections.abc import Iterable
from typing import Literal

from ....runtime.sites import GENERATED, STDLIB, Sources
from .events import Caller, Role

Frame = tuple[str, str, int | None]  # file, function, and the line if it is known
_Part = Role | Literal["thin", "keras-op", "keras-layer", "loop", "interceptor"]

# The first match on "path:function" says what a package's frame is.
_LIGHTNING: dict[str, _Part] = {r"/loops/|/trainer/trainer\.py": "loop", "": "framework"}
_PARTS: dict[str, dict[str, _Part]] = {
    "torch": {
        r"/autograd/\w+\.py:(_engine_run_backward|backward|grad)$": "backward",
        r"/utils/data/": "loader",
        r"/distributed/(.+/)?fsdp/|:pack_to_cpu$|:unpack_from_cpu$": "offload",
        r"/torch/(optim|distributed|profiler|nn/parallel)/": "framework",
        r"/(grad_scaler|checkpoint|clip_grad|utils/rnn|random|graphs)\.py": "framework",
        r"/torch/(nn/utils|utils/tensorboard|ao)/|/serialization\.py": "library",
        "": "thin",
    },
    "keras": {
        r"trainer\.py:(fit|evaluate|predict|\w+_on_batch)$": "loop",
        r"/(trainers|optimizers|callbacks)/|/trainer\.py": "framework",
        r"/seed_generator\.py|:torch_seed_generator$": "framework",
        r"/layers/layer\.py|/torch_utils\.py": "thin",
        r"/(layers|losses|metrics|models)/": "keras-layer",
        r"/ops/operation\.py|/traceback_utils\.py|/backend/torch/layer\.py": "thin",
        "": "keras-op",
    },
    "lightning": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "lightning_fabric": {r"/wrappers\.py": "thin", "": "framework"},
    **{
        package: {"": "thin"}
        for package in (STDLIB, GENERATED, "utilcallbacks", "lightning_utilities", "einops")
    },
}


class Callers:
    """Reads stacks."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._parts: dict[tuple[str, str], _Part] = {}

    def of(self, stack: Iterable[Frame], keras_pins_cpu: bool = False) -> Caller:
        """`stack` runs outwards from the op. The layer is left for the caller to fill."""
        frames = self._within_step(stack)
        if any(part == "loader" for part, _ in frames):  # a dataset's code, whoever wrote it
            return Caller("loader")
        user = next((frame for part, frame in frames if part == "user"), None)
        site = self._sources.site(user[0], user[2], user[1]) if user and user[2] else None
        through_keras = False
        for part, (file, _, _) in frames:
            if part == "user":
                pinned = through_keras and keras_pins_cpu
                return Caller("user", site, through_keras=through_keras, pinned=pinned)
            if part == "library":
                return Caller("library", site, self._sources.library(file))
            if part == "offload":
                return Caller("offload", site)
            # A built-in Keras layer computes where Keras says, unless a scope says otherwise.
            if part == "framework" or (part == "keras-layer" and not keras_pins_cpu):
                return Caller("framework", site)
            through_keras = through_keras or part != "thin"
        return Caller("backward")  # the autograd engine's own op

    def _within_step(self, stack: Iterable[Frame]) -> list[tuple[_Part, Frame]]:
        frames: list[tuple[_Part, Frame]] = []
        for frame in stack:
            key = frame[:2]
            if key not in self._parts:
                self._parts[key] = self._part(*key)
            part = self._parts[key]
            if part in ("loop", "backward"):
                break
            if part == "interceptor":  # a mode or a tensor subclass passes on its caller's op
                frames.clear()
            else:
                frames.append((part, frame))
        return frames

    def _part(self, file: str, function: str) -> _Part:
        if function in ("__torch_dispatch__", "__torch_function__"):
            return "interceptor"
        package = self._sources.library(file)
        if package is None:
            return "user"
        path = f"{file}:{function}".replace("\\", "/")
        patterns = _PARTS.get(package, {})
        return next((part for key, part in patterns.items() if re.search(key, path)), "library")
