"""The message and the fix for each cause of work on the host."""

from collections.abc import Sequence

from ..analysis.run import SeenWork
from ..records.ops import HostWork
from ..records.placement import Stray
from ..records.units import plural, size

Text = tuple[str, str | None]  # the message and the advice

_EVERY_STEP = 0.9  # of traced steps; a step that was skipped or cut short may lack it
_MAX_NAMES = 3

_KEEP_METRIC = (
    "Make the metric an attribute of the model (several go in a MetricCollection or "
    "nn.ModuleDict) so that it moves with it, and pass it GPU tensors. In Keras, create it outside "
    "any CPU device scope."
)
_WRITTEN = (
    "Create the tensor that the results are written to on the input's device (device=x.device)."
)
_STRAY = {
    "weight": (
        "weights",
        "Create the layer on the GPU with the rest of the model, and remove what moves it or its "
        "inputs to the CPU. If it does not fit there, ignore this finding.",
    ),
    "buffer": ("buffers", "Let the buffer move with the model: remove what puts it on the CPU."),
    "optimizer-state": (
        "optimizer state",
        "Create or load the optimizer after the model is on the GPU, so that its state follows "
        "the weights.",
    ),
    "metric-state": ("metric state", _KEEP_METRIC),
}
_SYNC = {
    "scalar-read": (
        "A value is read from the GPU",
        "Keep the value as a tensor (add it up with .detach(), choose with torch.where) and read "
        "it once in many steps.",
    ),
    "data-dependent-shape": (
        "An output shape depends on the data",
        "Use a form whose output shape is fixed, such as torch.where or masked_fill in place of a "
        "boolean index, or give the op its size (num_classes, output_size).",
    ),
    "explicit": (
        "The device is synchronized",
        "Remove the call, or keep it for timing only: torch orders the GPU's work by itself.",
    ),
    None: (
        "A value is sent up from the host",
        "Make the tensor once and keep it on the GPU, or pass a plain Python number.",
    ),
}


def when(seen: SeenWork) -> str:
    """How often the work happens, as the end of a sentence."""
    step = "validation step" if seen.modes == {"validation"} else "step"
    if not seen.recurs:
        return f"in an occasional {step}"
    return f"in every {step}" if seen.rate >= _EVERY_STEP else f"in many {step}s"


def of_work(work: HostWork, often: str, on_gpu: bool = True) -> Text:
    """Describe work that no stray tensor explains."""
    if work.count > 1 and work.cause not in ("download", "repeated-upload"):  # they give a sum
        often = f"{work.count:,} times {often}"
    if work.code == "host-sync":
        what, fix = _SYNC.get(work.cause, _SYNC[None])
        if work.cause == "scalar-read" and (work.op or "").startswith("linalg"):
            what = "A status is read from the GPU"
            fix = _linalg_fix(work.op or "")
        op = f" ({work.op})" if work.op not in (None, "to", "synchronize") else ""
        text: Text = f"{what}{op} {often}, so the host waits.", fix
    elif work.code == "host-transfer":
        text = _transfer(work, often)
    elif work.code == "cpu-tensor":
        text = _tensor(work, often)
    elif work.cause == "host-callback":
        text = _callback(work, often, on_gpu)
    else:
        text = _op(work, often)
    if work.library and work.cause != "offload":
        return (
            f"Inside {work.library}: {text[0]}",
            f"Look for an option or a newer version of {work.library} that avoids it, or call it "
            "less often.",
        )
    return text


def of_strays(strays: Sequence[Stray], works: Sequence[HostWork]) -> Text:
    """Describe tensors of one kind on the CPU, with the copies that they cause."""
    amount = size(sum(stray.bytes for stray in strays))
    if strays[0].offloaded:
        return f"{amount} is offloaded to the CPU on purpose, and copied up when needed.", None
    noun, advice = _STRAY[strays[0].kind]
    tensors = plural(sum(stray.tensors for stray in strays), "tensor")
    message = f"{amount} of {noun} ({tensors}) is on the CPU while the model trains on the GPU"
    if len(strays) > 1:
        names = ", ".join(stray.layer for stray in strays[:_MAX_NAMES])
        message += f", in {len(strays)} layers such as {names}"
    copies = _copies(sum(w.down_bytes for w in works), sum(w.up_bytes for w in works))
    return f"{message}{copies}{' in a step' if copies else ''}.", advice


def _op(work: HostWork, often: str) -> Text:
    op = work.op or "An op"
    copies = _copies(work.down_bytes, work.up_bytes)
    runs = f"{op} runs on the CPU {often}{copies}."
    if work.cause == "no-gpu-kernel":
        if work.detail:
            return (
                f"{op} has no GPU kernel for {work.detail}, so it runs on the CPU {often}{copies}.",
                f"Cast its inputs from {work.detail} to a dtype that has one, such as float32.",
            )
        return (
            f"{op} has no kernel for this GPU, so it runs on the CPU {often}{copies}.",
            "Use an equivalent op that has one, or a newer version of the framework that adds it.",
        )
    if work.cause == "pinned":
        return (
            f"{op} is pinned to the CPU by a device scope, and runs there {often}{copies}.",
            "Remove the CPU device scope around it.",
        )
    if work.cause == "hybrid-kernel":
        return (
            f"{op} takes GPU tensors but does most of its work on the CPU, {often}.",
            "Use eigh or eigvalsh if the matrix is symmetric, power iteration if one eigenvalue "
            "is enough, or compute it less often.",
        )
    if work.cause == "offload":
        return f"Tensors are offloaded to the CPU on purpose {often}{copies}.", None
    if work.cause != "cpu-inputs":
        return runs, None
    if work.detail == "written":
        return runs, _WRITTEN
    if work.detail == "mixed":
        return runs, (
            "Drop .cpu(), and create the tensors that it is used with on the input's device "
            "(device=x.device)."
        )
    if work.down_bytes:
        return runs, "Drop .cpu(), or whatever moves its inputs there, so that it runs on the GPU."
    if work.detail == "batch":
        return runs, "Move the batch to the GPU first, or do this in the loader's workers."
    return runs, (
        "Create it on the input's device (device=x.device), or once as a buffer if it never "
        "changes."
    )


def _callback(work: HostWork, often: str, on_gpu: bool) -> Text:
    op = work.op or "A callback"
    message = f"{op} calls back into Python {often}{_copies(work.down_bytes, work.up_bytes)}"
    message += ", and the GPU waits for it." if on_gpu else "; on a GPU it would stall the step."
    if op.startswith("debug"):
        return message, "Remove it once you have finished debugging."
    if op == "io_callback":
        return message, "Return the values from the step, and do the I/O outside it."
    ops = "jax.numpy" if op == "pure_callback" else "TensorFlow ops"
    return message, f"Rewrite it with keras.ops or {ops}, or move it to the input pipeline."


def _tensor(work: HostWork, often: str) -> Text:
    name = work.holder or "A tensor"
    used = f"{work.op} runs there" if work.op else "it is used"
    message = f"{name} is on the CPU, and {used} {often}{_copies(work.down_bytes, work.up_bytes)}."
    if work.cause in _STRAY:
        return message, _STRAY[work.cause][1]
    if work.detail == "outsider":
        return message, (
            "Move it to the GPU once with .to(device), or make it an attribute of the model. Then "
            "drop the copies."
        )
    how = (
        "Keep the modules in an nn.ModuleList or nn.ModuleDict"
        if work.detail == "module"
        else "Register it with register_buffer (nn.Parameter or nn.ParameterList if it is trained)"
    )
    return message, f"{how}: .to() skips lists, dicts and plain tensors. Then drop the copies."


def _transfer(work: HostWork, often: str) -> Text:
    if work.cause == "repeated-upload":
        amount = f" ({size(work.up_bytes)})" if work.up_bytes else ""
        name = work.holder or work.detail or "The same data"
        return (
            f"{name}{amount} {'are' if ' and ' in name else 'is'} uploaded again {often}.",
            "Put it on the GPU once: as a buffer (register_buffer), or in Keras as a weight with "
            "trainable=False.",
        )
    copies = _copies(work.down_bytes, work.up_bytes)
    if work.cause == "round-trip":
        message = f"Data goes from the GPU to the host and back {often}{copies}."
        if work.detail == "written":
            return message, _WRITTEN
        return message, (
            "Do the work in between with tensor ops on the GPU. If only a CPU library can do it, "
            "do it once for the whole batch, or less often."
        )
    if work.cause == "download":
        return (
            f"{size(work.down_bytes)} is copied from the GPU to the host {often}.",
            "Count or collect with tensors on the device (in torch .detach(), not .cpu()), and "
            "copy the result once an epoch.",
        )
    return f"Data moves between the GPU and the host {often}{copies}.", None


def _linalg_fix(op: str) -> str:
    if op in ("linalg_inv", "linalg_solve", "linalg_cholesky", "linalg_lu_factor"):
        return f"Use torch.{op.replace('_', '.', 1)}_ex, which skips the check."
    return "Call it once on a batch of matrices, or less often."


def _copies(down: int, up: int) -> str:
    if down and up:
        both = "back" if size(down) == size(up) else f"{size(up)} up"
        return f", with {size(down)} copied down and {both}"
    return f", with {size(down or up)} copied {'down' if down else 'up'}" if down or up else ""
