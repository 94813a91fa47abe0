"""The weights of the engine that trains are on the CPU.

Training then works, only many times slower, and frameworks fall back to the CPU without an error.
The causes are `cpu-only-build`, `unsupported-card`, `driver-too-old`, `driver-broken`,
`missing-library`, `hidden-by-env`, `no-container-access`, `tf-native-windows`, `not-selected` and
`no-gpu` (info). [The GPU is not used](gpu-not-used.md) has the evidence, the fix and the limits of
each.

```python
# Before
trainer = Trainer(accelerator="cpu")
# After
trainer = Trainer(accelerator="gpu")
```
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..capabilities import engine_named, framework_named
from ..records.environment import Build, DriverError, ListedGpu, Machine
from ..records.findings import Finding
from ..records.placement import Stray
from .core.context import Context
from .core.rule import Check, Rule, Stage, Topic, one_per_run
from .core.settling import at_once
from .shared.device_map import what_it_left

CODE = "gpu-not-used"

_TARGET_OF_VENDOR = {"NVIDIA": "cuda", "AMD": "rocm", "Intel": "xpu", "Apple": "mps"}
_PLATFORM_OF_TARGET = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "XPU", "mps": "Metal"}
# By error: what is wrong with the driver, and the fix.
_DRIVER_FAULTS: dict[int, tuple[str, str]] = {
    DriverError.NO_PERMISSION: (
        "denies this process access",
        "Get access to /dev/nvidia*, or to a job's GPU",
    ),
    DriverError.DRIVER_NOT_LOADED: (
        "is not loaded",
        "Reboot; if it is still not loaded, reinstall the driver",
    ),
    DriverError.LIBRARY_NOT_FOUND: ("is not installed", "Install the NVIDIA driver"),
    DriverError.GPU_IS_LOST: (
        "has lost the card",
        "Reboot, and check the card's power and cooling",
    ),
    DriverError.VERSION_MISMATCH: (
        "differs in version from its kernel module, as after an upgrade",
        "Reboot",
    ),
}


class Obstacle(NamedTuple):
    """Something that stands between an engine and a GPU, with its fix."""

    cause: str | None
    message: str  # a clause, with no full stop
    advice: str


def check(context: Context) -> Iterator[Finding]:
    """Find why a run whose weights were never on a GPU is on the CPU."""
    run = context.run
    if run.build and not run.on_gpu:
        finding = explain(run.machine, run.build)
        strays = run.placement.strays if run.placement else ()
        # As a warning it is the run's only finding, so it speaks for `cpu-tensor` too.
        yield _with_device_map(finding, strays) if strays and finding.advice else finding


def _with_device_map(finding: Finding, on_disk: Sequence[Stray]) -> Finding:
    advice = finding.advice
    if finding.cause == "not-selected":  # a model with layers on disk cannot be moved
        advice = 'Load it with device_map={"": 0}, in fewer bits if it does not fit on the GPU.'
    return replace(finding, message=f"{finding.message} {what_it_left(on_disk)}", advice=advice)


def explain(machine: Machine | None, build: Build) -> Finding:
    """The one finding of a run on the CPU. `machine` is None if the driver never answered.

    The cause is the obstacle without whose removal no other fix would help: first a build that
    cannot drive the GPU, then what keeps the GPU from this process, then the build's fit to it.
    """
    if build.gpus:
        # torch lists a GPU that it has no kernels for, and selecting that one would raise.
        unfit = _unsupported_gpu(machine, build) if machine else None
        return _warning(unfit or _not_selected(machine, build))
    if machine is None:
        return _warning(_unanswered(build))
    vendor = _vendor(machine, build)
    if vendor is None:
        return _no_gpu(machine)
    blocked = _access(machine, build, vendor)
    if wrong := _wrong_build(machine, build, vendor):
        also = f" Also, {blocked.message}. {blocked.advice}" if blocked else ""
        return _warning(wrong._replace(advice=wrong.advice + also))
    return _warning(
        blocked
        or _unsupported_gpu(machine, build)
        or _old_driver(machine, build)
        or _missing_library(machine, build)
        or (_not_selected(machine, build) if build.pinned_by else _unexplained(machine, build))
    )


def _vendor(machine: Machine, build: Build) -> str | None:
    """Whose GPU there is evidence of, if anyone's."""
    error = machine.nvml_error
    if machine.cards:
        return machine.cards[0].vendor
    if machine.nvidia_on_bus or machine.nvidia_nodes:
        return "NVIDIA"
    if error not in (None, DriverError.LIBRARY_NOT_FOUND, DriverError.DRIVER_NOT_LOADED):
        return "NVIDIA"  # only a running driver gives the other errors
    if machine.other_gpu:
        return machine.other_gpu
    if machine.container:
        # An image with a whole CUDA stack was made for a GPU, and the bus that it sees may be a
        # sandbox's. TensorFlow's default wheel, without the libraries, is no such sign.
        return "NVIDIA" if build.target == "cuda" and not build.missing_libraries else None
    # Cloud images ship a driver, so one that is not loaded counts only where the bus cannot tell.
    idle_driver = error == DriverError.DRIVER_NOT_LOADED
    return "NVIDIA" if idle_driver and machine.nvidia_on_bus is None else None


def _warning(obstacle: Obstacle) -> Finding:
    return Finding(
        code=CODE,
        cause=obstacle.cause,
        severity="warning",
        message=f"The model runs on the CPU: {obstacle.message}.",
        advice=obstacle.advice,
    )


def _no_gpu(machine: Machine) -> Finding:
    # Without a bus to look at, only NVIDIA's driver would have shown a GPU.
    kind = "NVIDIA GPU" if machine.nvidia_on_bus is None else "GPU"
    message = f"The model runs on the CPU: no {kind} was found on this machine."
    return Finding(code=CODE, cause="no-gpu", severity="info", message=message)


def _not_selected(machine: Machine | None, build: Build) -> Obstacle:
    """The engine could use the GPU, and the program chose the CPU."""
    gpu = _gpu_name(machine)
    if build.pinned_by:
        message = f"{build.pinned_by} keeps {_title(build)} off {gpu}"
        return Obstacle("not-selected", message, "Remove that to train on the GPU.")
    message = f"{_title(build)} can use {gpu}, but the model was not put there"
    return Obstacle("not-selected", message, _select_gpu_advice(machine, build))


def _select_gpu_advice(machine: Machine | None, build: Build) -> str:
    device = build.target if build.target and build.target != "rocm" else "cuda"
    if advice := engine_named(build.engine).select_gpu_advice:
        return advice
    variables = machine.variables if machine else {}
    return framework_named(build.trainer or "").select_gpu_advice(device, variables)


def _unanswered(build: Build) -> Obstacle:
    """The driver never answered, so only the build is known."""
    if build.target is None:
        return _cpu_only(build, "any GPU", "NVIDIA", None)
    message = f"{_title(build)} finds no GPU, and the NVIDIA driver did not answer in time"
    return Obstacle(None, message, "See whether nvidia-smi answers.")


def _unexplained(machine: Machine, build: Build) -> Obstacle:
    """There is a GPU that the engine cannot reach, and no evidence of why."""
    message = f"{_title(build)} cannot reach {_gpu_name(machine)}"
    if build.error and build.error.strip():
        message += f'. It says: "{build.error.strip().splitlines()[0][:200]}"'
    call = engine_named(build.engine).diagnostic_call(build)
    advice = f"For its own reason, call {call} in a new process." if call else "Check its driver."
    return Obstacle(None, message, advice)


def _title(build: Build) -> str:
    """The engine and its version."""
    return f"{engine_named(build.engine).title} {build.version}"


def _gpu_name(machine: Machine | None) -> str:
    """The GPU in question, with its article."""
    if machine is None:
        return "a GPU"
    if machine.cards:
        gpu = _visible_gpus(machine)[0]
        return f"the {gpu.name}" if gpu.name else f"the {gpu.vendor} GPU"
    if machine.nvidia_on_bus or machine.nvidia_nodes:
        return "the NVIDIA GPU"
    return f"the {machine.other_gpu} GPU" if machine.other_gpu else "a GPU"


def _wrong_build(machine: Machine, build: Build, vendor: str) -> Obstacle | None:
    """The build has no code for this maker's GPUs."""
    gpu = _gpu_name(machine)
    release = tuple(map(int, re.findall(r"\d+", build.version)[:2]))
    last = engine_named(build.engine).last_native_windows_release
    if last and machine.system == "Windows" and release > last:
        return Obstacle(
            "tf-native-windows",
            f"{_title(build)} cannot use {gpu}, as GPU support on native Windows ended with "
            f"{_dotted(last)}",
            "Run it under WSL2, or use another Keras backend, such as KERAS_BACKEND=torch.",
        )
    if build.target is None:
        return _cpu_only(build, gpu, vendor, machine)
    if build.target != _TARGET_OF_VENDOR.get(vendor):
        made_for = _PLATFORM_OF_TARGET.get(build.target, build.target)
        message = f"{_title(build)} is built for {made_for}, which cannot drive {gpu}"
        return Obstacle("unsupported-card", message, _install_advice(build, vendor, machine))
    return None


def _cpu_only(build: Build, gpu: str, vendor: str, machine: Machine | None) -> Obstacle:
    """The build has no GPU code at all."""
    message = f"{_title(build)} is a CPU-only build, so it cannot use {gpu}"
    return Obstacle("cpu-only-build", message, _install_advice(build, vendor, machine))


def _install_advice(build: Build, vendor: str, machine: Machine | None) -> str:
    platform = _PLATFORM_OF_TARGET.get(_TARGET_OF_VENDOR.get(vendor, ""), vendor)
    advice = engine_named(build.engine).install_advice(platform, machine)
    return advice or f"Install its plug-in or build for {platform}, or use Keras's torch backend."


def _access(machine: Machine, build: Build, vendor: str) -> Obstacle | None:
    """The container, the driver or a variable keeps the GPU from this process."""
    if vendor == "NVIDIA":
        return _container(machine) or _driver(machine) or _hidden(machine, build)
    if machine.container and not (machine.cards or machine.other_nodes):
        files = "--device /dev/kfd --device /dev/dri" if vendor == "AMD" else "--device /dev/dri"
        return _no_access(f"Start the container with GPU access, as in docker run {files}.")
    return _hidden(machine, build)


def _no_access(advice: str) -> Obstacle:
    return Obstacle("no-container-access", "this container was given no GPU", advice)


def _container(machine: Machine) -> Obstacle | None:
    """The container was started without access to an NVIDIA GPU."""
    if not machine.container:
        return None
    if machine.cards:
        granted = machine.variables.get("NVIDIA_DRIVER_CAPABILITIES")
        if not granted or {"compute", "all"} & set(granted.split(",")):
            return None
        message = f"NVIDIA_DRIVER_CAPABILITIES={granted} gives this container no CUDA"
        advice = "Start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        return Obstacle("no-container-access", message, advice)
    error = machine.nvml_error
    host_is_down = machine.nvidia_on_bus and not machine.nvidia_module
    if error in (None, DriverError.NO_PERMISSION, DriverError.LIBRARY_NOT_FOUND) or (
        error == DriverError.DRIVER_NOT_LOADED and not host_is_down
    ):
        if (asked := machine.variables.get("NVIDIA_VISIBLE_DEVICES")) in ("", "void", "none"):
            return _no_access(
                "Start the container with GPU access, as in docker run --gpus all, and without "
                f"NVIDIA_VISIBLE_DEVICES={asked!r}."
            )
        seen = machine.nvidia_on_bus or machine.nvidia_module or machine.nvidia_nodes
        return _no_access(
            f"{'Start' if seen else 'If its host has one, start'} the container with GPU access: "
            "docker run --gpus all, apptainer --nv, or an nvidia.com/gpu limit in Kubernetes."
        )
    return None


def _driver(machine: Machine) -> Obstacle | None:
    """The NVIDIA driver does not work, or lists no GPU."""
    error = machine.nvml_error
    # A Jetson has a working driver and no NVML.
    if machine.cards or (error == DriverError.LIBRARY_NOT_FOUND and machine.nvidia_nodes):
        return None
    if error is None:
        message = "the NVIDIA driver shows this process no card"
        return Obstacle(None, message, "Under a scheduler, ask for a GPU; else see nvidia-smi.")
    fault, fix = _DRIVER_FAULTS.get(error, (f"fails with NVML error {error}", "See nvidia-smi"))
    if machine.container:
        fix = "See whether nvidia-smi works on the host, then start the container again"
    elif machine.wsl:
        fix = "Update the driver in Windows, remove any from inside WSL, and run wsl --shutdown"
    return Obstacle("driver-broken", f"the NVIDIA driver {fault}", f"{fix}.")


def _hidden(machine: Machine, build: Build) -> Obstacle | None:
    """An environment variable hides every GPU."""
    if machine.cards:
        hidden = not any(gpu.visible for gpu in machine.cards)
        names = ["CUDA_VISIBLE_DEVICES"] if hidden else []
    else:  # with no list of GPUs, only a mask that selects nothing anywhere is proof
        names = ["CUDA_VISIBLE_DEVICES"] if machine.other_gpu in (None, "AMD") else []
        if machine.other_gpu == "AMD":
            names += ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]
        names = [name for name in names if machine.variables.get(name) in ("", "-1")]
    if names:
        name = names[0]
        last = len(machine.cards) - 1
        numbers = f"card numbers from 0 to {last}" if last > 0 else "0"
        return Obstacle(
            "hidden-by-env",
            f"{name}={machine.variables.get(name, '')!r} hides {_gpu_name(machine)}",
            f"Unset it, or set it to {numbers}. If a scheduler set it, ask that for a GPU instead.",
        )
    if build.hidden_by:
        return Obstacle(
            "hidden-by-env", f"{build.hidden_by} hides {_gpu_name(machine)}", "Unset it."
        )
    return None


def _unsupported_gpu(machine: Machine, build: Build) -> Obstacle | None:
    """The build has kernels for none of the GPUs that it may use."""
    found = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(build.kernels))
    kernels = [(kind, (int(major), int(minor))) for kind, major, minor in found]
    # Which GPU a number in the mask means is a guess, too weak to overrule the framework.
    gpus = machine.cards if build.gpus else _visible_gpus(machine)
    capabilities = [gpu.capability for gpu in gpus if gpu.capability]
    if not kernels or not gpus or len(capabilities) < len(gpus):
        return None
    for capability in capabilities:
        for kind, needed in kernels:
            if capability >= needed and (kind == "compute" or capability[0] == needed[0]):
                return None
    capability = capabilities[0]
    lowest = min(needed for _, needed in kernels)
    has = f"{_gpu_name(machine)} has compute capability {_dotted(capability)}"
    if capability < lowest:
        message = f"{has}, and {_title(build)} needs {_dotted(lowest)} or more"
        advice = "Install an older build that still supports this card, or use a newer card."
    else:
        message = f"{has}, for which {_title(build)} has no kernels"
        advice = "Install a build that supports this card; a recent card needs a recent CUDA build."
    return Obstacle("unsupported-card", message, advice)


def _old_driver(machine: Machine, build: Build) -> Obstacle | None:
    """A driver runs every build of its own major version of CUDA, but none of a later one."""
    if not (machine.driver_cuda and build.cuda) or machine.driver_cuda[0] >= build.cuda[0]:
        return None
    driver = f"driver {machine.driver}" if machine.driver else "the driver"
    where = ""
    if machine.container:
        where = " on the host"
    elif machine.wsl:
        where = " in Windows"
    return Obstacle(
        "driver-too-old",
        f"{driver} supports CUDA {_dotted(machine.driver_cuda)} at most, and {_title(build)} is "
        f"built for CUDA {_dotted(build.cuda)}",
        f"Install a newer NVIDIA driver{where}, or a build for CUDA {machine.driver_cuda[0]}.",
    )


def _missing_library(machine: Machine, build: Build) -> Obstacle | None:
    """The build loads CUDA's libraries at run time, and some are not there."""
    if not build.missing_libraries:
        return None
    names = build.missing_libraries[:3]
    more = len(build.missing_libraries) - 3
    listed = ", ".join(names) + (f" and {more} more" if more > 0 else "")
    extra = engine_named(build.engine).cuda_extra(build)
    return Obstacle(
        "missing-library",
        f"{_title(build)} cannot load {listed}, so it skips {_gpu_name(machine)}",
        f'Install the CUDA libraries: pip install "{build.engine}[{extra}]=={build.version}".',
    )


def _visible_gpus(machine: Machine) -> list[ListedGpu]:
    """The GPUs that this process may use, or all of them if it may use none."""
    return [gpu for gpu in machine.cards if gpu.visible] or list(machine.cards)


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


RULE = Rule(
    code=CODE,
    causes=(
        "cpu-only-build",
        "unsupported-card",
        "driver-too-old",
        "driver-broken",
        "missing-library",
        "hidden-by-env",
        "no-container-access",
        "tf-native-windows",
        "not-selected",
        "no-gpu",
    ),
    checks=(Check(check, Stage.DEVICE),),
    topic=Topic.PLACEMENT,
    order=10,
    is_settled=at_once,
    subject=one_per_run,
    fails_as_info=True,
    splits_job_by_cause=True,
)
