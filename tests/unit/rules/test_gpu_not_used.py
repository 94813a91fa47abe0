"""Each cause of `gpu-not-used`, its fix, and which wins when several hold."""

import pytest
from msgspec.structs import replace

from tests.unit.rules.builder import ON_CPU, run_of, training
from utilcallbacks.records.environment import Build, ListedGpu, Machine
from utilcallbacks.rules.diagnose import diagnose

A100 = ListedGpu("NVIDIA A100", (8, 0))
SOUND = Machine("Linux", cards=(A100,), driver="580.65.06", driver_cuda=(13, 0))
BARE = Machine("Linux", nvml_error=12, nvidia_on_bus=0)
BOXED = replace(BARE, container=True)
SANDBOXED = replace(BOXED, nvidia_on_bus=None)
DENIED = replace(BOXED, nvidia_on_bus=1, nvidia_module=True)
VOID = replace(DENIED, variables={"NVIDIA_VISIBLE_DEVICES": "void"})
DRIVERLESS = replace(BARE, nvidia_on_bus=1)
HIDDEN = replace(
    SOUND, cards=(replace(A100, visible=False),), variables={"CUDA_VISIBLE_DEVICES": "1"}
)
OLD_DRIVER = replace(SOUND, driver="470.82.01", driver_cuda=(11, 4))
OLD_GPU = replace(SOUND, cards=(ListedGpu("Tesla K80", (3, 7)),))
WINDOWS = replace(SOUND, system="Windows")
AMD = replace(BARE, other_gpu="AMD", other_nodes=True)
MAC = Machine("Darwin", nvml_error=12, nvidia_on_bus=0, other_gpu="Apple")

TORCH_CPU = Build("torch", "2.13.0+cpu", trainer="lightning")
TORCH = Build(
    "torch", "2.6.0", trainer="lightning", target="cuda", cuda=(12, 4), kernels=("sm_75", "sm_80")
)
SEEING = replace(TORCH, gpus=1)
ROCM = Build("torch", "2.6.0+rocm6.2", target="rocm")
TF = Build("tensorflow", "2.22.0", 0, "keras", "cuda", (12, 5), ("compute_60",))
TF_PLAIN = replace(TF, missing_libraries=("libcudart.so.12", "libcudnn.so.9"))
TF_CPU = Build("tensorflow", "2.11.0", trainer="keras")
JAX_CPU = Build("jax", "0.10.2", trainer="keras")
JAX = replace(JAX_CPU, target="cuda", cuda=(12, 0))
JAX_OFF = replace(JAX, hidden_by="JAX_PLATFORMS=cpu", pinned_by='jax_platforms="cpu"')


def explain(machine, build):
    """The one finding of a run on the CPU. `machine` is None if the driver never answered."""
    entries = [machine, build] if machine else [build]
    adapter = build.trainer or "loop"
    (finding,) = diagnose(run_of(entries, placement=ON_CPU, adapter=adapter, engine=build.engine))
    return finding


def text(finding):
    return f"{finding.message} {finding.advice}"


@pytest.mark.parametrize(
    ("machine", "build", "cause", "says", "never"),
    [
        (SOUND, TORCH_CPU, "cpu-only-build", ["A100", "CUDA build"], ["driver", "toolkit"]),
        (SOUND, JAX_CPU, "cpu-only-build", ["jax[cuda13]"], ["driver"]),
        (OLD_GPU, JAX_CPU, "cpu-only-build", ["jax[cuda12]"], []),
        (WINDOWS, JAX_CPU, "cpu-only-build", ["WSL2"], ["pip"]),
        (SOUND, TF_CPU, "cpu-only-build", ["tensorflow[and-cuda]"], ["WSL"]),
        (WINDOWS, TF_CPU, "tf-native-windows", ["WSL2", "backend"], ["CUDA", "cuDNN", "install"]),
        (OLD_DRIVER, TORCH, "driver-too-old", ["11.4", "12.4", "newer", "build for CUDA 11"], []),
        (SOUND, TF_PLAIN, "missing-library", ["libcudnn.so.9", "A100"], ["no GPU"]),
        (SOUND, SEEING, "not-selected", ["accelerator"], ["move", ".to("]),
        (DENIED, TORCH, "no-container-access", ["--gpus all"], ["driver", "install"]),
        (SANDBOXED, TORCH, "no-container-access", ["If its host has one"], ["driver", "install"]),
        (OLD_GPU, TF, "unsupported-card", ["K80", "3.7", "6.0"], ["driver", "CPU-only"]),
        (HIDDEN, TORCH, "hidden-by-env", ["CUDA_VISIBLE_DEVICES='1'", "set it to 0"], ["install"]),
        (SOUND, JAX_OFF, "hidden-by-env", ["JAX_PLATFORMS=cpu"], ["install"]),
        (DRIVERLESS, TORCH, "driver-broken", ["not installed"], ["no GPU"]),
        (replace(BARE, nvml_error=18), TORCH, "driver-broken", ["Reboot"], ["install"]),
        (replace(DENIED, nvml_error=999), TORCH, "driver-broken", ["host"], ["install"]),
        (AMD, TORCH_CPU, "cpu-only-build", ["AMD", "ROCm"], ["CUDA"]),
        (AMD, TORCH, "unsupported-card", ["AMD", "ROCm"], ["driver"]),
        (MAC, TF_CPU, "cpu-only-build", ["Metal"], ["cuda"]),
        (SOUND, replace(TORCH, error="Error 802\nmore"), None, ["Error 802"], ["more"]),
        (None, TORCH, None, ["did not answer"], []),
        (replace(DRIVERLESS, wsl=True), TORCH, "driver-broken", ["wsl --shutdown"], ["Reboot"]),
        (VOID, TORCH, "no-container-access", ["without NVIDIA_VISIBLE_DEVICES='void'"], []),
    ],
)
def test_a_cause_has_its_evidence_and_its_own_fix(machine, build, cause, says, never):
    finding = explain(machine, build)
    assert (finding.code, finding.cause, finding.severity) == ("gpu-not-used", cause, "warning")
    assert [part for part in says if part not in text(finding)] == []
    assert [part for part in never if part.lower() in text(finding).lower()] == []


@pytest.mark.parametrize(
    ("machine", "build"),
    [
        *[(BARE, build) for build in (TORCH_CPU, TORCH, TF, TF_PLAIN, JAX_CPU, JAX_OFF, ROCM)],
        *[(BOXED, build) for build in (TORCH_CPU, TORCH, TF, TF_PLAIN, JAX_CPU)],
        *[(SANDBOXED, build) for build in (TORCH_CPU, TF_PLAIN, JAX_CPU)],
        (replace(BARE, nvml_error=9), TORCH),  # a cloud image on a CPU instance
        (replace(BARE, nvml_error=None), TORCH),
        (replace(BARE, variables={"CUDA_VISIBLE_DEVICES": ""}), TORCH),
        (Machine("Windows", nvml_error=12), TF_CPU),
        (Machine("Linux", wsl=True, nvml_error=12), TORCH),
    ],
)
def test_a_machine_with_no_gpu_gets_one_calm_line(machine, build):
    finding = explain(machine, build)
    assert (finding.cause, finding.severity, finding.advice) == ("no-gpu", "info", None)
    assert "\n" not in finding.message


@pytest.mark.parametrize(
    ("machine", "build", "cause"),
    [
        (HIDDEN, TF_PLAIN, "hidden-by-env"),
        (OLD_DRIVER, TORCH_CPU, "cpu-only-build"),
        (OLD_DRIVER, TF_PLAIN, "driver-too-old"),
        (replace(OLD_GPU, driver_cuda=(11, 4)), TF_PLAIN, "unsupported-card"),
        (DENIED, TF_PLAIN, "no-container-access"),
        (replace(DENIED, nvml_error=9), TORCH, "no-container-access"),  # a stub in the image
        (replace(DENIED, nvml_error=9, nvidia_module=False), TORCH, "driver-broken"),
        (replace(AMD, container=True, other_nodes=False), ROCM, "no-container-access"),
        (replace(AMD, variables={"HIP_VISIBLE_DEVICES": "-1"}), ROCM, "hidden-by-env"),
        (Machine("Windows", nvml_error=9), TORCH, "driver-broken"),
        (WINDOWS, replace(TF_CPU, version="2.10.1"), "cpu-only-build"),
        (replace(SOUND, wsl=True), TF_PLAIN, "missing-library"),
        (SOUND, replace(JAX_CPU, hidden_by="JAX_PLATFORMS=cpu"), "cpu-only-build"),
        (SOUND, replace(JAX_OFF, hidden_by=None), "not-selected"),
        (None, TORCH_CPU, "cpu-only-build"),
        (replace(SOUND, driver_cuda=(12, 0)), TORCH, None),  # a minor version behind is fine
        (replace(BARE, nvidia_nodes=True), TORCH, None),  # a Jetson has no NVML
        (replace(DRIVERLESS, nvml_error=None), TORCH, None),  # a job that asked for no GPU
        (replace(SOUND, cards=(ListedGpu(),)), TORCH, None),
    ],
)
def test_precedence(machine, build, cause):
    finding = explain(machine, build)
    assert (finding.cause, finding.severity) == (cause, "warning")


@pytest.mark.parametrize(("machine", "second"), [(HIDDEN, "CUDA_VISIBLE"), (DENIED, "--gpus")])
def test_a_cpu_build_comes_first_and_tells_of_the_next_obstacle(machine, second):
    finding = explain(machine, TORCH_CPU)
    assert finding.cause == "cpu-only-build"
    assert second in finding.advice


def test_a_container_that_may_list_gpus_but_not_compute():
    machine = replace(SOUND, container=True, variables={"NVIDIA_DRIVER_CAPABILITIES": "utility"})
    assert explain(machine, TORCH).cause == "no-container-access"
    granted = replace(machine, variables={"NVIDIA_DRIVER_CAPABILITIES": "compute,utility"})
    assert explain(granted, TORCH).cause is None


@pytest.mark.parametrize("machine", [None, BARE, BOXED, HIDDEN, OLD_DRIVER, DRIVERLESS, MAC])
def test_a_framework_that_sees_a_gpu_is_believed(machine):
    assert explain(machine, SEEING).cause == "not-selected"


@pytest.mark.parametrize(
    ("capabilities", "kernels", "cause"),
    [
        ([(6, 1)], ("sm_75", "compute_90"), "unsupported-card"),
        ([(12, 0)], ("sm_80", "sm_90a"), "unsupported-card"),
        ([(12, 0)], ("sm_80", "compute_90"), "not-selected"),
        ([(12, 1)], ("sm_100", "sm_120"), "not-selected"),
        ([(8, 9)], ("sm_86",), "not-selected"),
        ([(3, 5), (8, 0)], ("sm_80",), "not-selected"),
    ],
)
def test_a_gpu_that_would_raise_is_not_recommended(capabilities, kernels, cause):
    machine = replace(SOUND, cards=tuple(ListedGpu("Card", each) for each in capabilities))
    assert explain(machine, replace(SEEING, kernels=kernels)).cause == cause


def test_a_guess_at_the_mask_does_not_overrule_the_framework():
    machine = replace(SOUND, cards=(*OLD_GPU.cards, *HIDDEN.cards))
    assert explain(machine, SEEING).cause == "not-selected"
    assert explain(machine, TF).cause == "unsupported-card"


@pytest.mark.parametrize(
    ("build", "variables", "says"),
    [
        (replace(SEEING, trainer="loop", target="mps"), {}, '.to("mps")'),
        (replace(SEEING, trainer="loop", target="rocm"), {}, '.to("cuda")'),
        (replace(SEEING, trainer="keras"), {}, 'keras.device("cpu")'),
        (replace(SEEING, trainer="keras"), {"KERAS_TORCH_DEVICE": "cpu"}, "Unset KERAS_TORCH"),
        (replace(TF, gpus=1), {}, "tf.device"),
        (replace(TF, gpus=1, pinned_by="set_visible_devices"), {}, "set_visible_devices"),
        (replace(JAX, gpus=1), {}, "pulls the whole model"),
    ],
)
def test_how_to_select_depends_on_who_chose(build, variables, says):
    finding = explain(replace(SOUND, variables=variables), build)
    assert finding.cause == "not-selected"
    assert says in text(finding)


def test_a_model_that_was_moved_to_the_gpu_after_the_start_has_no_finding():
    assert diagnose(run_of(SOUND, SEEING, training())) == []


@pytest.mark.parametrize("container", [False, True])
def test_a_gpu_that_another_vendors_driver_lists_is_not_taken_for_nvidias(container):
    machine = replace(
        BARE, cards=(ListedGpu("Instinct MI300X", vendor="AMD"),), container=container
    )
    finding = explain(machine, TORCH_CPU)
    assert "MI300X" in finding.message and "ROCm" in finding.advice
    assert "CUDA" not in text(finding) and "container" not in text(finding)
    assert explain(machine, ROCM).cause is None
    assert explain(machine, TORCH).cause == "unsupported-card"
