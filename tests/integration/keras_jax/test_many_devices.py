"""`keras.distribution` over the bed's four host devices."""

import jax
import keras
import numpy as np
import pytest
from keras import distribution

from tests.integration.kit import untimed_warnings
from tests.integration.kit_keras import BATCH, arrays, fit, model

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX has a GPU here")


@pytest.fixture(autouse=True)
def no_gpu_and_no_distribution_left(nvml):
    nvml.put("count", 0)
    yield
    distribution.set_distribution(None)


def model_parallel():
    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts[".*body/kernel"] = (None, "model")
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


@pytest.mark.parametrize(
    ("make", "shard_shape"), [(distribution.DataParallel, (16, 16)), (model_parallel, (16, 8))]
)
def test_sharded_and_replicated_weights_count_once(make, shard_shape, caplog):
    distribution.set_distribution(make())
    keras.utils.set_random_seed(0)
    net = model()
    report = fit(net, 3, epochs=2, shuffle=False)
    kernel = net.layers[0].kernel.value
    assert [shard.data.shape for shard in kernel.addressable_shards] == [shard_shape] * 4
    assert report.run.placement.weights == net.count_params()
    assert report.run.placement.cpu_bytes == 4 * net.count_params()
    assert (report.verdict.ran_on, len(report.epochs), untimed_warnings(report)) == ("cpu", 2, [])
    assert caplog.text.count("verdict: ") == 1

    keras.utils.set_random_seed(0)
    twin = model()
    twin.fit(*arrays(3), BATCH, epochs=2, shuffle=False, verbose=0)
    assert np.array_equal(kernel, twin.layers[0].kernel.value)
