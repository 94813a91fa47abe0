"""`keras.distribution` over several host devices, which JAX makes only at start-up."""

from tests.integration.kit import run_script


def test_sharded_and_replicated_weights_count_once(tmp_path):
    source = """
        from tools.simgpu import nvml

        nvml.put("count", 0)
        import keras, numpy as np
        from keras import distribution
        from tests.integration.kit import warnings
        from tests.integration.kit_keras import arrays, fit, model

        mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
        layouts = distribution.LayoutMap(mesh)
        layouts[".*body/kernel"] = (None, "model")
        for spread, shards in (
            (distribution.DataParallel(), (16, 16)),
            (distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch"), (16, 8)),
        ):
            distribution.set_distribution(spread)
            keras.utils.set_random_seed(0)
            net = model()
            report = fit(net, 6, epochs=2, shuffle=False)
            kernel = net.layers[0].kernel.value
            assert [shard.data.shape for shard in kernel.addressable_shards] == [shards] * 4
            assert report.run.placement.weights == net.count_params()
            assert report.run.placement.cpu_bytes == 4 * net.count_params()
            assert (report.verdict.ran_on, len(report.epochs), warnings(report)) == ("cpu", 2, [])
            keras.utils.set_random_seed(0)
            twin = model()
            twin.fit(*arrays(6), 8, epochs=2, shuffle=False, verbose=0)
            assert np.array_equal(kernel, twin.layers[0].kernel.value)
    """
    flags = "--xla_force_host_platform_device_count=4"
    done = run_script(tmp_path, source, KERAS_BACKEND="jax", XLA_FLAGS=flags)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("utilcallbacks: verdict") == 2
