"""An eager step can turn tensors into NumPy by itself, which no graph can."""

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from tests.integration.keras_tensorflow.ops_kit import around, assert_clean, fit, placed, unseen
from tests.integration.kit import name
from tests.marks import needs


def sorted_in_numpy(h):
    order = np.sort(h.numpy(), axis=1)
    return h + tf.constant(order)


def through_scipy(h):
    return h * scipy.special.expit(h.numpy())


def scaled(h):
    scale = np.abs(h.numpy()).max(axis=0) + 1
    return h / keras.ops.convert_to_tensor(scale)


def collected(h, kept=[]):  # noqa: B006
    kept[:] = [h.numpy()]
    return h


@pytest.mark.parametrize(
    ("function", "cause", "text"),
    [
        (sorted_in_numpy, "round-trip", "np.sort"),
        pytest.param(
            through_scipy,
            "round-trip",
            "expit",
            marks=needs("tensorflow", "2.22", "may hide the copy back"),
        ),
        (scaled, "round-trip", "np.abs"),
        (collected, "download", "kept[:]"),
    ],
)
def test_a_copy_to_numpy(function, cause, text):
    (finding,) = placed(fit(around(function, run_eagerly=True)))
    assert (name(finding), finding.severity) == (f"host-transfer/{cause}", "warning")
    assert (finding.layer, finding.file) == ("block/custom", __file__)
    assert text in finding.source and "8.0 KiB" in finding.message


def reads_little(h):
    rows = int(tf.shape(h)[0]) + len(tf.shape(h).numpy())
    return h * np.ones(h.shape[1], "float32") if float(tf.reduce_max(h)) < rows else h


def test_shapes_and_scalars_are_no_copies():
    assert_clean(fit(around(reads_little, run_eagerly=True)))


def test_a_function_inside_is_said_to_be_unseen():
    report = fit(around(tf.function(tf.tanh), run_eagerly=True))
    assert unseen(report).startswith("ops inside the tf.functions")
    assert report.ops_not_counted == "tf.functions"


def test_nothing_stays_patched_after_a_step_that_raises():
    from tensorflow.python.eager import context
    from tensorflow.python.framework import constant_op
    from tensorflow.python.ops import script_ops

    def state():
        patched = type(tf.ones(1))._numpy, constant_op.convert_to_eager_tensor
        return *patched, script_ops.py_func_common, list(context.context().op_callbacks)

    before = state()
    with pytest.raises(tf.errors.InvalidArgumentError):
        fit(around(lambda h: tf.debugging.check_numerics(h / 0, "mine"), run_eagerly=True))
    assert state() == before
