"""Why JAX trains on the CPU."""

import jax
import keras
import pytest

from tests.integration.kit_keras import fit
from tests.integration.machines import NO_LIBRARY, assert_not_used, stage
from tests.marks import needs
from utilcallbacks.engines.jax import build

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX has a GPU here")


@pytest.fixture(autouse=True)
def a_host_with_a_gpu(nvml, monkeypatch, tmp_path):
    stage(monkeypatch, tmp_path)


@pytest.fixture
def plug_in(monkeypatch):
    """A CUDA plug-in is listed, as after `pip install jax-cuda12-plugin`, but has not started."""
    monkeypatch.setattr(build, "_plugins", lambda: ["jax_plugins.xla_cuda12"])


@pytest.mark.usefixtures("virtual_time")  # the first line waits for the driver to answer
def test_no_plug_in(caplog):
    logged = []
    hook = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_, **__: logged.append(caplog.text)
    )
    report = fit(callbacks=[hook]).to_dict()
    assert_not_used(report, "cpu-only-build", ['pip install "jax[cuda1'], ["driver", "toolkit"])
    assert "WARNING [gpu-not-used]" in logged[0]


def test_no_gpu(nvml, caplog):
    nvml.put("fail.nvmlInitWithFlags", NO_LIBRARY)
    assert_not_used(fit().to_dict(), "no-gpu")
    assert "WARNING" not in caplog.text and caplog.text.count("[gpu-not-used]") == 1


@needs("jax", "0.6", "may not keep a plug-in's error")
def test_a_plug_in_without_its_libraries(plug_in):
    assert_not_used(fit().to_dict(), "missing-library", ["libcu", "jax[cuda12]"], ["no GPU"])


def test_jax_platforms(plug_in, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    before = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cpu")
    try:
        assert_not_used(fit().to_dict(), "hidden-by-env", ["JAX_PLATFORMS=cpu"], ["install"])
    finally:
        jax.config.update("jax_platforms", before)
