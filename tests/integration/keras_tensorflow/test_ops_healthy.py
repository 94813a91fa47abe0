"""No alarm on ordinary models, nor on work that is on the CPU by design."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.integration.keras_tensorflow.ops_kit import (
    BATCH,
    CLASSES,
    WIDTH,
    around,
    arrays,
    assert_clean,
    compiled,
    dataset,
    fit,
)
from tests.marks import needs


@pytest.fixture
def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    keras.mixed_precision.set_global_policy("float32")


def classify(model, x, batch=BATCH, validate=True, **options):
    """Train `model` on the samples `x`, and return the report."""
    data = dataset((x, np.arange(len(x)) % CLASSES), batch)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    compiled(model, loss=loss, metrics=["accuracy"], **options)
    return fit(model, data, validation_data=data if validate else None)


def clipped_adam():
    return keras.optimizers.Adam(global_clipnorm=1.0)


def stack(shape, *inside, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *inside, layers.Dense(CLASSES)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MobileNetV3Small", "ResNet50", "EfficientNetB0", "ConvNeXtTiny"])
def test_keras_applications(name, mixed_precision):
    body = getattr(keras.applications, name)(
        weights=None, include_top=False, input_shape=(32, 32, 3), pooling="avg"
    )
    images = arrays(2, (32, 32, 3), batch=2)[0]
    assert_clean(classify(stack((32, 32, 3), body), images, batch=2, optimizer=clipped_adam()))


@pytest.mark.parametrize("eager", [False, True])
def test_a_convolutional_network_in_mixed_precision(eager, mixed_precision):
    model = stack(
        (8, 8, 3),
        layers.Rescaling(0.5),
        layers.ZeroPadding2D(),
        layers.Conv2D(4, 3),
        layers.BatchNormalization(),
        layers.ReLU(6),
        layers.SeparableConv2D(4, 3, padding="same"),
        layers.MaxPooling2D(),
        layers.UpSampling2D(),
        layers.SpatialDropout2D(0.1),
        layers.GlobalAveragePooling2D(),
    )
    assert_clean(classify(model, arrays(2, (8, 8, 3))[0], run_eagerly=eager))


def tokens():
    ids = np.random.default_rng(0).integers(1, 50, size=(2 * BATCH, 6))
    ids[::2, 4:] = 0
    return ids


@pytest.mark.parametrize(
    ("make", "eager"),
    [
        pytest.param(
            lambda: layers.Bidirectional(layers.LSTM(8, use_cudnn=False)),
            False,
            marks=needs("keras", "3.12", "may need cuDNN for it"),
        ),
        (lambda: layers.GRU(8, dropout=0.1, use_cudnn=False), False),
        (lambda: layers.GRU(8, use_cudnn=False), True),
        (lambda: layers.SimpleRNN(8), False),
    ],
    ids=["lstm", "gru", "eager gru", "simple"],
)
def test_recurrent_layers(make, eager):
    model = stack((6,), layers.Embedding(50, 8, mask_zero=True), make(), dtype="int32")
    assert_clean(classify(model, tokens(), validate=False, run_eagerly=eager))


@pytest.mark.parametrize("eager", [False, True])
def test_attention(eager):
    ids = keras.Input((6,), dtype="int32")
    h = layers.Embedding(50, 16, mask_zero=True)(ids)
    h = h + layers.MultiHeadAttention(2, 8, dropout=0.1)(h, h, use_causal_mask=True)
    h = layers.Dense(16, "gelu")(layers.LayerNormalization()(h))
    h = layers.GlobalAveragePooling1D()(layers.Attention()([h, h]))
    model = keras.Model(ids, layers.Dense(CLASSES)(h))
    assert_clean(classify(model, tokens(), run_eagerly=eager))


WORDS = ["red", "green", "blue", "dark red"]


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda: layers.StringLookup(vocabulary=WORDS, output_mode="one_hot"), WORDS),
        (lambda: layers.TextVectorization(vocabulary=WORDS[:3], output_mode="multi_hot"), WORDS),
        (lambda: layers.Hashing(8, output_mode="one_hot"), WORDS),
        (lambda: layers.IntegerLookup(vocabulary=[5, 9], output_mode="multi_hot"), [5, 9, 7, 5]),
        (lambda: layers.CategoryEncoding(10, "count"), [5, 9, 7, 5]),
        pytest.param(
            lambda: layers.Discretization([6.0, 8.0], output_mode="one_hot"),
            [5.0, 9.0, 7.0, 5.0],
            marks=needs("keras", "3.16", "may not run it at all"),
        ),
    ],
    ids=["strings", "text", "hashing", "integers", "categories", "buckets"],
)
def test_lookup_layers(make, values, eager):
    x = tf.constant(values * BATCH)[:, None]
    model = stack((1,), make(), layers.Flatten(), dtype=x.dtype.name)
    data = tf.data.Dataset.from_tensor_slices((x, arrays()[1])).batch(BATCH)
    report = fit(compiled(model, run_eagerly=eager), data)
    assert_clean(report)
    if values is WORDS:
        assert report.ops_not_counted == "text ops"


@pytest.mark.parametrize("eager", [False, True])
def test_gradient_clipping_and_loss_scaling(eager, mixed_precision):
    model = stack((WIDTH,))
    assert_clean(classify(model, arrays(2)[0], optimizer=clipped_adam(), run_eagerly=eager))


def test_an_embeddings_sparse_gradients_are_clipped():
    model = stack((6,), layers.Embedding(50, 8), layers.Flatten(), dtype="int32")
    assert_clean(classify(model, tokens(), validate=False, optimizer=clipped_adam()))


def test_augmentation_layers():
    model = stack(
        (8, 8, 3),
        layers.RandomFlip(),
        layers.RandomRotation(0.1),
        layers.RandomZoom(0.1),
        layers.RandomContrast(0.1),
        layers.Resizing(6, 6),
        layers.GaussianNoise(0.1),
        layers.Flatten(),
    )
    assert_clean(classify(model, arrays(2, (8, 8, 3))[0]))


def test_built_in_metrics_schedules_and_accumulation():
    metrics = keras.metrics
    schedule = keras.optimizers.schedules.CosineDecay(0.01, 100, warmup_steps=2, warmup_target=0.1)
    model = around(
        optimizer=keras.optimizers.AdamW(schedule, clipnorm=1.0, gradient_accumulation_steps=2),
        loss="binary_crossentropy",
        metrics=[
            metrics.AUC(),
            metrics.Precision(),
            metrics.F1Score(),
            metrics.BinaryIoU(),
            metrics.TopKCategoricalAccuracy(2),
        ],
    )
    model.layers[-1].activation = keras.activations.sigmoid
    x, y = arrays()
    sample_weights = y[:, 0]
    assert_clean(fit(model, dataset((x, y.round(), sample_weights))))


@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 2}, {"run_eagerly": True}], ids=str
)
def test_work_in_tf_data(options):
    @tf.function
    def root(x):
        return x + tf.linalg.sqrtm(tf.eye(WIDTH) * x[0])[0]

    def prepare(x, y):
        with tf.device("CPU"):
            x = tf.numpy_function(np.sort, [x], x.dtype) + tf.py_function(root, [x], x.dtype)
        return tf.ensure_shape(x, (WIDTH,)), y

    data = tf.data.Dataset.from_tensor_slices(arrays(2)).map(prepare).batch(BATCH).prefetch(2)
    assert_clean(fit(around(**options), data, validation_data=data))


def checked(h):
    tf.debugging.assert_all_finite(h, "not finite")
    tf.debugging.assert_less(tf.reduce_max(h), 1e9)
    tf.summary.histogram("h", h, step=0)
    tf.print(tf.shape(h)[0], output_stream="file:///dev/null")
    return tf.reshape(h, (tf.shape(h)[0] * 1, tf.reduce_prod(tf.shape(h)[1:])))


@pytest.mark.parametrize("eager", [False, True])
def test_checks_summaries_and_shape_arithmetic(eager, tmp_path):
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        assert_clean(fit(around(checked, run_eagerly=eager)))
