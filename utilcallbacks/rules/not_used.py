"""`gpu-not-used`: why the weights are on the CPU.

The cause named is the obstacle without whose removal no other fix would help: first a build that
cannot drive the GPU, then what keeps the GPU from this process, then the build's fit to the card.
"""

from ..records.environment import Build, Machine
from ..records.findings import Finding
from . import obstacles
from .obstacles import Obstacle

_CODE = "gpu-not-used"


def explain(machine: Machine | None, build: Build) -> Finding:
    """The one finding of a run on the CPU. `machine` is None if the driver never answered."""
    if build.gpus:
        # torch lists a card that it has no kernels for, and selecting that one would raise.
        unfit = obstacles.unsupported_card(machine, build) if machine else None
        return _warning(unfit or _not_selected(machine, build))
    if machine is None:
        return _warning(_unanswered(build))
    vendor = _vendor(machine, build)
    if vendor is None:
        return _no_gpu(machine)
    access = obstacles.access(machine, build, vendor)
    if wrong := obstacles.wrong_build(machine, build, vendor):
        also = f" Also, {access.message}. {access.advice}" if access else ""
        return _warning(wrong._replace(advice=wrong.advice + also))
    return _warning(
        access
        or obstacles.unsupported_card(machine, build)
        or obstacles.old_driver(machine, build)
        or obstacles.missing_library(machine, build)
        or (_not_selected(machine, build) if build.pinned_by else _unexplained(machine, build))
    )


def _vendor(machine: Machine, build: Build) -> str | None:
    """Whose GPU there is evidence of, if anyone's."""
    error = machine.nvml_error
    if machine.cards or machine.nvidia_on_bus or machine.nvidia_nodes:
        return "NVIDIA"
    if error not in (None, obstacles.LIBRARY_NOT_FOUND, obstacles.DRIVER_NOT_LOADED):
        return "NVIDIA"  # only a running driver gives the other errors
    if machine.other_gpu:
        return machine.other_gpu
    if machine.container:
        # An image with a whole CUDA stack was made for a GPU, and the bus that it sees may be a
        # sandbox's. TensorFlow's default wheel, without the libraries, is no such sign.
        return "NVIDIA" if build.target == "cuda" and not build.missing_libraries else None
    # Cloud images ship a driver, so one that is not loaded counts only where the bus cannot tell.
    idle_driver = error == obstacles.DRIVER_NOT_LOADED
    return "NVIDIA" if idle_driver and machine.nvidia_on_bus is None else None


def _warning(obstacle: Obstacle) -> Finding:
    return Finding(
        code=_CODE,
        cause=obstacle.cause,
        severity="warning",
        message=f"Training runs on the CPU: {obstacle.message}.",
        advice=obstacle.advice,
    )


def _no_gpu(machine: Machine) -> Finding:
    # Without a bus to look at, only NVIDIA's driver would have told of a GPU.
    kind = "NVIDIA GPU" if machine.nvidia_on_bus is None else "GPU"
    message = f"Training runs on the CPU: no {kind} was found on this machine."
    return Finding(code=_CODE, cause="no-gpu", severity="info", message=message)


def _not_selected(machine: Machine | None, build: Build) -> Obstacle:
    gpu = obstacles.gpu_name(machine)
    if build.pinned_by:
        message = f"{build.pinned_by} keeps {obstacles.title(build)} off {gpu}"
        return Obstacle("not-selected", message, "Remove that to train on the GPU.")
    message = f"{obstacles.title(build)} can use {gpu}, but the model was not put there"
    return Obstacle("not-selected", message, _how_to_select(machine, build))


def _how_to_select(machine: Machine | None, build: Build) -> str:
    device = "cuda" if build.target in (None, "rocm") else build.target
    if build.trainer == "lightning":
        name = "gpu" if device in ("cuda", "mps") else device
        return f'Set the Trainer\'s accelerator, as in Trainer(accelerator="{name}").'
    if build.engine == "tensorflow":
        return 'Build and fit the model outside any tf.device("CPU") scope or CPU strategy.'
    if build.engine == "jax":
        return (
            "Create the weights on the default device, outside any CPU scope: one weight that is "
            "committed to the CPU, as by jax.device_put, pulls the whole model there."
        )
    if build.trainer != "keras":
        return f'Move the model and each batch to the GPU with .to("{device}").'
    if machine and machine.variables.get("KERAS_TORCH_DEVICE", "").startswith("cpu"):
        return "Unset KERAS_TORCH_DEVICE, which tells Keras to use the CPU."
    return (
        'Build and fit the model outside any keras.device("cpu") scope, or set '
        f"KERAS_TORCH_DEVICE={device} before importing Keras."
    )


def _unanswered(build: Build) -> Obstacle:
    if build.target is None:
        return obstacles.cpu_only(build, "any GPU", "NVIDIA", None)
    message = f"{obstacles.title(build)} finds no GPU, and the NVIDIA driver did not answer in time"
    return Obstacle(None, message, "See whether nvidia-smi answers.")


def _unexplained(machine: Machine, build: Build) -> Obstacle:
    message = f"{obstacles.title(build)} cannot reach {obstacles.gpu_name(machine)}"
    if build.error and build.error.strip():
        message += f'. It says: "{build.error.strip().splitlines()[0][:200]}"'
    ask = {
        "torch": "torch.cuda.init()" if build.target in ("cuda", "rocm") else None,
        "tensorflow": 'tf.config.list_physical_devices("GPU") under TF_CPP_MAX_VLOG_LEVEL=3',
        "jax": 'jax.devices("gpu")',
    }.get(build.engine)
    advice = f"For its own reason, call {ask} in a new process." if ask else "Check its driver."
    return Obstacle(None, message, advice)
