"""Run examples on this machine's GPU, or else on the simulated one, or else on the CPU.

python examples/launch.py                               # the demo: a CPU op found and fixed
python examples/launch.py examples/slow_run.py --fixed  # one script, with its arguments
"""

import logging
import os
import re
import subprocess
import sys
import types
import warnings
from pathlib import Path
from typing import Any

import pynvml

HERE = Path(__file__).resolve().parent
DEMO = HERE / "cpu_op_lightning.py"
# Lightning starts this file again for each other rank, with the example's arguments alone.
SCRIPT_VARIABLE = "SIMULATED_EXAMPLE"
KERNEL_SECONDS = 0.0003
MATMUL_SECONDS = 0.003


def main() -> None:
    if script := os.environ.get(SCRIPT_VARIABLE):
        run_simulated(Path(script))
    elif sys.argv[1:]:
        launch(Path(sys.argv[1]), sys.argv[2:])
    else:
        demo()


def demo() -> None:
    """Train with a CPU op, train again with the fix that the warning gives, and compare."""
    before = training_seconds(launch(DEMO, []))
    after = training_seconds(launch(DEMO, ["--fixed"]))
    print(f"\n== Training took {before} s before the fix and {after} s after it.")


def training_seconds(output: str) -> str:
    (seconds,) = re.findall(r"^trained in ([\d.]+) s", output, re.MULTILINE)
    return seconds


def launch(script: Path, arguments: list[str]) -> str:
    """Run one example in a new process. Show and return its output, and exit if it fails."""
    if not script.is_file():
        sys.exit(f"There is no script {script}.")
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0", **os.environ}
    program = script
    if has_gpu():
        where = "on this machine's GPU"
    elif reason := why_no_simulator(script, environment):
        where = f"on the CPU: there is no NVIDIA GPU, and no simulated one ({reason})"
    else:
        where = "on a SIMULATED GPU, as this machine has none"
        environment[SCRIPT_VARIABLE] = str(script.resolve())
        program = Path(__file__)
    print(f"\n== {' '.join([script.name, *arguments])}, {where}", flush=True)
    command = [sys.executable, "-u", program, *arguments]
    lines = []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        sys.exit(abs(process.returncode))
    return "".join(lines)


def has_gpu() -> bool:
    try:
        pynvml.nvmlInit()
        return bool(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return False


def imports(script: Path, package: str) -> bool:
    return bool(re.search(rf"^(import|from) {package}\b", script.read_text(), re.MULTILINE))


def why_no_simulator(script: Path, environment: dict[str, str]) -> str | None:
    """The reason why the simulated GPU cannot be used, or None if it can.

    It is built in another process, so that a failure leaves this one as it was.
    """
    device = "tf_device" if imports(script, "keras") else "torch_device"
    command = [sys.executable, "-c", f"from tools.simgpu import {device}; {device}.install()"]
    built = subprocess.run(
        command, cwd=HERE.parent, env=environment, capture_output=True, text=True, check=False
    )
    errors = built.stderr.strip().splitlines() or ["its build failed"]
    return errors[-1][:200] if built.returncode else None


def run_simulated(script: Path) -> None:
    """Add the simulated GPU to this process, then run the example as its main module."""
    sys.path.insert(0, str(HERE.parent))
    if imports(script, "keras"):
        simulate_for_keras()
    elif imports(script, "transformers"):
        simulate_for_transformers()
    else:
        simulate_for_torch()
    example = sys.modules["__main__"] = types.ModuleType("__main__")
    example.__file__ = str(script)
    exec(compile(script.read_text(), script, "exec"), vars(example))


def simulate_for_torch() -> None:
    """Make every Lightning `Trainer` train on the simulated GPU."""
    import lightning

    from tools.simgpu import torch_device

    torch_device.install()
    torch_device.set_kernel_seconds(KERNEL_SECONDS)
    construct = lightning.Trainer.__init__

    def on_the_simulator(trainer: Any, **given: Any) -> None:
        devices = given.get("devices")
        simulated = torch_device.trainer_kwargs(devices=devices if type(devices) is int else 1)
        construct(trainer, **given | simulated)

    lightning.Trainer.__init__ = on_the_simulator
    # Lightning would say that there is no GPU: it does not know the simulated one.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")


def simulate_for_transformers() -> None:
    """Make Accelerate, and so Hugging Face's Trainer, choose the simulated GPU."""
    from tools.simgpu import torch_device

    torch_device.install()
    torch_device.set_kernel_seconds(KERNEL_SECONDS)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"


def simulate_for_keras() -> None:
    """Make Keras train on the simulated GPU, without XLA, which would compile for the CPU."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    from tools.simgpu import tf_device

    tf_device.install()
    tf_device.set_matmul_seconds(MATMUL_SECONDS)
    import keras

    compile_model = keras.Model.compile

    def without_xla(model: Any, *args: Any, **kwargs: Any) -> None:
        compile_model(model, *args, **kwargs | {"jit_compile": False})

    keras.Model.compile = without_xla


if __name__ == "__main__":
    main()
