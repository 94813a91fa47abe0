"""Names the part of a framework that a frame belongs to, such as the gradient scaler."""

import functools
import re
from collections.abc import Iterable

from ..records.base import Component
from .file_names import FRAMEWORKS

# These have a frame, but share their line with the function around them.
COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")

# By a pattern for "path:function". The first match counts.
_COMPONENTS: dict[str, Component] = {
    r"/torch/.*grad_scaler\.py:": "grad-scaler",
    r"/logger_connector/result\.py:metrics$|/callbacks/progress/": "progress-bar",
    r"/logger_connector/logger_connector\.py:log_metrics$": "logger",
    r"/core/module\.py:__to_tensor$": "logged-number",
    r"/torch/autograd/__init__\.py:(backward|grad)$": "backward",
    r"/torch/optim/|/keras/src/(backend/torch/)?optimizers/": "optimizer",
    r"/deepspeed/runtime/zero/\w+\.py:step$": "optimizer",
    r"/deepspeed/runtime/(swap_tensor/|zero/.*:\w*(offload|from_gpu))": "offloading",
    r"/accelerate/(hooks\.py:(pre|post)_forward$|utils/offload\.py)": "offloading",
    r"/torch/storage\.py:cpu$|/safetensors/torch\.py:_to(bytes|_ndarray)$": "download",
    r"/keras/src/backend/torch/(ops/)?core\.py:convert_to_numpy$": "download",
    r"/torch/nn/parallel/parallel_apply\.py:parallel_apply$": "replicas",
    r"/eager/execute\.py:": "graph",
    # Lightning runs the step as a closure, from within the optimizer and the scaler.
    r"/loops/optimization/|/plugins/precision/": "loop",
}
# The loop of Hugging Face's Trainer itself, and not what it calls, reads each loss.
_TRAINER_LOOP = re.compile(r"/transformers/trainer\.py:(_run_epoch|_inner_training_loop)$")


def is_fit(library: str | None, function: str) -> bool:
    """Whether this is a framework's `fit`, beyond which a stack says nothing of the training."""
    if library == "transformers":
        return function in ("train", "evaluation_loop")
    return library in FRAMEWORKS and function == "fit"


def component_of(frames: Iterable[tuple[str, str]]) -> Component | None:
    """The innermost known component among `frames`: files and functions, innermost first."""
    known = (_component(*frame, is_innermost=not depth) for depth, frame in enumerate(frames))
    return next(filter(None, known), None)


@functools.lru_cache(maxsize=4096)
def _component(file: str, function: str, is_innermost: bool) -> Component | None:
    path = f"{file}:{function}".replace("\\", "/")
    if is_innermost and _TRAINER_LOOP.search(path):
        return "nan-filter"
    return next((name for key, name in _COMPONENTS.items() if re.search(key, path)), None)
