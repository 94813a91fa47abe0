"""Why TensorFlow trains on the CPU. Its wheel is a CUDA build, installed without CUDA's libraries.

It runs in a process of its own, as Keras's backend is fixed at import.
"""

import importlib.util
import json

import pytest

from tests.integration.kit import run_script
from tests.integration.machines import assert_not_used

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow") is None, reason="TensorFlow is not installed"
)

SCRIPT = """
    import json, logging, platform
    from pathlib import Path

    import keras, numpy as np, pytest, tensorflow as tf
    from tests.integration.machines import NO_LIBRARY, stage
    from tests.virtual.clock import VirtualClock
    from tools.simgpu import nvml
    from utilcallbacks.keras import GPUMonitor

    nvml.install()
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    lines, reports = [], {}
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("utilcallbacks").addHandler(handler)
    hook = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_, **__: lines.append("step"))

    def fit(name, keys={}, system="Linux", mask=None, cuda=True, **machine):
        with pytest.MonkeyPatch.context() as patch:
            VirtualClock().install(patch)  # the driver answers at once, on any machine
            stage(patch, Path(name), **machine)
            patch.setattr(platform, "system", lambda: system)
            if mask is not None:
                patch.setenv("CUDA_VISIBLE_DEVICES", mask)
            if not cuda:
                patch.setattr(tf.test, "is_built_with_cuda", lambda: False)
            nvml.reset()
            for key, value in keys.items():
                nvml.put(key, value)
            monitor = GPUMonitor()
            lines.clear()
            model.fit(np.ones((16, 8)), np.ones(16), 4, callbacks=[monitor, hook], verbose=0)
            reports[name] = monitor.report.to_dict() | {"first": lines[: lines.index("step")]}

    nothing = {"fail.nvmlInitWithFlags": NO_LIBRARY}
    fit("missing-library")
    fit("tf-native-windows", system="Windows", cuda=False)
    fit("cpu-only-build", cuda=False)
    fit("unsupported-card", {"major": 3, "minor": 0})
    fit("driver-too-old", {"cuda": 11040})
    fit("hidden-by-env", mask="-1")
    fit("driver-broken", {"fail.nvmlInitWithFlags": 18})
    fit("no-container-access", nothing, container=True, bus=["NVIDIA"])
    fit("no-gpu", nothing, container=True)
    reports["can-use-cuda"] = bool(tf.config.list_physical_devices("GPU"))
    reports["is-cuda"] = tf.test.is_built_with_cuda()
    Path("reports.json").write_text(json.dumps(reports))
"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    done = run_script(folder, SCRIPT, KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="-1")
    assert done.returncode == 0, done.stderr
    reports = json.loads((folder / "reports.json").read_text())
    if reports["can-use-cuda"] or not reports["is-cuda"]:
        pytest.skip("needs a CUDA build of TensorFlow that reaches no GPU")
    return reports


@pytest.mark.parametrize(
    ("cause", "says", "never"),
    [
        ("missing-library", ["libcu", "tensorflow[and-cuda]"], ["no GPU", "driver"]),
        ("tf-native-windows", ["WSL2", "backend"], ["CUDA", "cuDNN", "install"]),
        ("cpu-only-build", ["tensorflow[and-cuda]"], ["driver"]),
        ("unsupported-card", ["3.0"], ["driver", "CPU-only"]),
        ("driver-too-old", ["11.4", "built for CUDA 1"], []),
        ("hidden-by-env", ["CUDA_VISIBLE_DEVICES"], ["install"]),
        ("driver-broken", ["reboot"], []),
        ("no-container-access", ["--gpus all"], ["install", "driver"]),
        ("no-gpu", [], ["install", "container"]),
    ],
)
def test_each_cause(reports, cause, says, never):
    assert_not_used(reports[cause], cause, says, [*never, "factory", "register"])
    assert "".join(reports[cause]["first"]).count("[gpu-not-used]") == 1  # before the first step
