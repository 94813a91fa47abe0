"""The model trains on the CPU, and not on a GPU.

All of the model's weights are on the CPU. The finding says why, and gives the fix for that reason.

## Why it matters

Frameworks fall back to the CPU without an error. Training still works, but many times more slowly.

## How to fix it

The fix depends on the [cause](#causes). `utilcallbacks doctor` looks for the same causes without
starting a training run.

Before, in a Lightning script that does not select the GPU:

```python
trainer = Trainer(accelerator="cpu")
```

After:

```python
trainer = Trainer(accelerator="gpu")
```

Before, in Keras on a TensorFlow that lacks its CUDA libraries:

```sh
pip install tensorflow
```

After:

```sh
pip install "tensorflow[and-cuda]"
```

## When it is reported

It is reported once, usually before the first step, and is a warning for every cause but `no-gpu`.
The warning hides the findings about ops and speed, since the fix would change them all. Only the
framework that trains the model is checked.

## Causes

[The guide](../guide/gpu-use.md#causes) has the evidence for each cause, and its limits.

- `not-selected`: the framework can use the GPU, but the program did not put the model there. Select
  the GPU in the trainer, call `.to(device)`, or leave the CPU device scope.
- `cpu-only-build`: the installed framework has no GPU support. Install its build for your GPU.
- `missing-library`: TensorFlow or JAX cannot load a CUDA library. Install its CUDA extra.
- `unsupported-card`: the build has no kernels for this GPU. Install one that supports it.
- `driver-too-old`: the build needs a newer driver, or a newer macOS. Update that, or install an
  older build.
- `driver-broken`: the driver is missing, is not loaded, has lost the GPU or denies access. The
  finding says whether to install it, reboot or get access.
- `hidden-by-env`: a variable such as `CUDA_VISIBLE_DEVICES` hides every GPU. Unset or correct it.
- `no-container-access`: the container was given no GPU. Start it with `docker run --gpus all`.
- `cpu-runtime`: the Colab or Kaggle runtime has no GPU. Choose one in the runtime's settings.
- `tf-native-windows`: TensorFlow 2.11 and later cannot use a GPU on native Windows. Use WSL2, or
  another Keras backend.
- `rosetta`: an Intel build of Python is running on Apple silicon. Install an arm64 Python.
- `no-gpu` (info): no GPU was found on this machine.
- No cause: the framework cannot reach the GPU for another reason, or the driver did not answer. The
  finding quotes the framework's own error, if there is one.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ..capabilities import engine_named, framework_named
from ..records.environment import OLD_PYNVML_CURE, Build, Machine
from ..records.findings import Finding
from ..records.placement import Stray
from .core.context import Context
from .core.rule import Check, Rule, Stage, Topic, one_per_run
from .core.settling import at_once
from .obstacles.access import cpu_runtime, no_way_in, other_driver
from .obstacles.builds import (
    cpu_only,
    missing_library,
    old_driver,
    old_macos,
    rosetta,
    unsupported_gpu,
    wrong_build,
)
from .obstacles.obstacle import Obstacle, gpu_name, title_of, vendor_of
from .shared.device_map import what_it_left

CODE = "gpu-not-used"

# By the build's target: what it needs, and the survey cannot see.
_REQUIREMENTS = {
    "rocm": "this release of ROCm supports the card",
    "xpu": "Intel's driver is installed with its Level Zero runtime",
}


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
    if machine and machine.rosetta:  # even where it sees the GPU, Lightning refuses to use it
        return _warning(rosetta())
    if build.gpus:
        # torch lists a GPU that it has no kernels for, and selecting that one would raise.
        unfit = unsupported_gpu(machine, build) if machine else None
        return _warning(unfit or _not_selected(machine, build))
    if machine is None:
        return _warning(_unanswered(build))
    vendor = vendor_of(machine, build)
    if vendor is None:
        runtime = cpu_runtime(machine)
        return _warning(runtime) if runtime else _no_gpu(machine)
    blocked = no_way_in(machine, build, vendor)
    if wrong := wrong_build(machine, build, vendor):
        also = f" Also, {blocked.message}. {blocked.advice}" if blocked else ""
        return _warning(wrong._replace(advice=wrong.advice + also))
    return _warning(
        blocked
        or other_driver(machine)
        or unsupported_gpu(machine, build)
        or old_driver(machine, build)
        or old_macos(machine, build)
        or missing_library(machine, build)
        or (_not_selected(machine, build) if build.pinned_by else _unexplained(machine, build))
    )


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
    kind = "NVIDIA GPU" if machine.nvidia_on_bus is None or machine.wsl else "GPU"
    unseen = ", and WSL does not show AMD's or Intel's" if machine.wsl else ""
    message = f"The model runs on the CPU: no {kind} was found on this machine{unseen}."
    return Finding(code=CODE, cause="no-gpu", severity="info", message=message)


def _not_selected(machine: Machine | None, build: Build) -> Obstacle:
    """The engine could use the GPU, and the program chose the CPU."""
    gpu = gpu_name(machine)
    if build.pinned_by:
        message = f"{build.pinned_by} keeps {title_of(build)} off {gpu}"
        return Obstacle("not-selected", message, "Remove that to train on the GPU.")
    message = f"{title_of(build)} can use {gpu}, but the model was not put there"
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
        return cpu_only(build, "any GPU", "NVIDIA", None)
    if build.target != "cuda":
        message = f"{title_of(build)} finds no GPU, and the driver did not answer in time"
        return Obstacle(None, message, "Run utilcallbacks doctor.")
    message = f"{title_of(build)} finds no GPU, and the NVIDIA driver did not answer in time"
    return Obstacle(None, message, "See whether nvidia-smi answers.")


def _unexplained(machine: Machine, build: Build) -> Obstacle:
    """There is a GPU that the engine cannot reach, and no evidence of why."""
    message = f"{title_of(build)} cannot reach {gpu_name(machine)}"
    if build.error and build.error.strip():
        message += f'. It says: "{build.error.strip().splitlines()[0][:200]}"'
    if machine.old_pynvml and build.target == "cuda":
        message += ", and an outdated pynvml hides what its driver says"
        return Obstacle(None, message, f"{OLD_PYNVML_CURE} Then run utilcallbacks doctor.")
    call = engine_named(build.engine).diagnostic_call(build)
    advice = f"For its own reason, call {call} in a new process." if call else "Check its driver."
    if build.target in _REQUIREMENTS:
        advice = f"See whether {_REQUIREMENTS[build.target]}. {advice}"
    return Obstacle(None, message, advice)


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
        "cpu-runtime",
        "tf-native-windows",
        "rosetta",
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
