"""Keras's capabilities, and its words for advice."""

from collections.abc import Mapping, Sequence

from ...capabilities import Framework

_PER_BATCH = {"fit": "train_on_batch", "predict": "predict_on_batch", "evaluate": "test_on_batch"}


def _select_gpu_advice(device: str, variables: Mapping[str, str]) -> str:
    """The advice for the torch backend. The other backends choose the device themselves."""
    if variables.get("KERAS_TORCH_DEVICE", "").startswith("cpu"):
        return "Unset KERAS_TORCH_DEVICE, which tells Keras to use the CPU."
    return (
        'Build and fit the model outside any keras.device("cpu") scope, or set '
        f"KERAS_TORCH_DEVICE={device} before importing Keras."
    )


def _per_batch_advice(calls: Sequence[str]) -> str:
    changes = (f"{new}() in place of {old}()" for old, new in _PER_BATCH.items() if old in calls)
    return f"Use {' and '.join(changes)}: the same step, with no dataset or callbacks to set up."


FRAMEWORK = Framework(
    name="keras",
    packages=("keras", "tf_keras"),
    syncs_each_step=True,
    first_epoch=1,
    progress_bar="ProgbarLogger",
    refresh_advice="Pass verbose=2 to fit, which prints one line an epoch.",
    checkpoint_option="ModelCheckpoint's save_freq",
    logging_option='TensorBoard\'s update_freq="epoch" and histogram_freq',
    validation_options=("validation_freq", "validation_steps"),
    fuse_option="steps_per_execution",
    select_gpu_advice=_select_gpu_advice,
    step_calls=("train_function", "test_function", "predict_function", "run_step", "get_data"),
    per_batch_advice=_per_batch_advice,
)

# A hand-written loop over Keras models. It is listed by `keras_loop/framework.py`.
HAND_LOOP = Framework(
    name="keras-loop",
    packages=FRAMEWORK.packages,
    has_loggers=False,
    runs_user_code_between_epochs=True,
    fuse_option="one compiled function for a whole step, or for several",
    select_gpu_advice=_select_gpu_advice,
)
