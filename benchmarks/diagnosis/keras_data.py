"""The sources of batches that Keras takes."""

import keras
import numpy as np

from . import work

WIDTH = 16


def arrays(samples):
    """Random inputs and targets."""
    return tuple(np.random.default_rng(0).random((samples, n), "float32") for n in (WIDTH, 4))


class Batches(keras.utils.PyDataset):
    """A dataset of `count` batches that each take `ms` to make."""

    def __init__(self, setup, count, ms):
        super().__init__(workers=max(setup.workers, 1))
        self.count = count
        self.ms = ms
        self.batch = arrays(setup.batch)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        work.sleep(self.ms)
        return self.batch


def generator(setup, ms):
    batch = arrays(setup.batch)
    while True:
        work.sleep(ms)
        yield batch


def pipeline(setup, count, ms):
    """A tf.data pipeline whose Python stage takes `ms` a batch."""
    import tensorflow as tf

    def decode(x):
        work.KINDS[setup.load_by](ms)
        return x

    def stage(x, y):
        return tf.ensure_shape(tf.numpy_function(decode, [x], x.dtype), x.shape), y

    data = tf.data.Dataset.from_tensor_slices(arrays(count * setup.batch))
    data = data.batch(setup.batch, drop_remainder=True)
    if setup.shuffle == "before":
        data = data.shuffle(count)
    if ms:
        data = data.map(stage)
    if setup.shuffle == "after":
        data = data.shuffle(count)
    options = tf.data.Options()
    options.autotune.enabled = False  # it adds a prefetch, and stalls some epochs at random
    return (data.prefetch(2) if setup.prefetch else data).with_options(options)


def source(setup, count, ms):
    """The data arguments of `fit`, for `count` batches that each take `ms` to make."""
    if setup.source == "dataloader":
        from .torch_parts import loader

        return (loader(setup, count, ms),)
    if setup.source == "generator":
        return (generator(setup, ms),)
    if setup.source == "tf.data":
        return (pipeline(setup, count, ms),)
    if setup.source == "pydataset":
        return (Batches(setup, count, ms),)
    return arrays(count * setup.batch)
