import pytest


@pytest.fixture(autouse=True)
def fresh_device():
    """Undo the duration that a test gave to matrix products."""
    from tools.simgpu import tf_device

    yield
    tf_device.set_matmul_seconds(0)


@pytest.fixture(autouse=True)
def arrays_without_autotuning(monkeypatch):
    """Turn off the tuning thread in the pipeline that Keras builds around arrays.

    Freeing an iterator waits for that thread, often for tenths of a second, and each epoch has one.
    """
    import tensorflow as tf
    from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

    options = tf.data.Options()
    options.autotune.enabled = False
    original = ArrayDataAdapter.get_tf_dataset
    monkeypatch.setattr(
        ArrayDataAdapter, "get_tf_dataset", lambda self: original(self).with_options(options)
    )
