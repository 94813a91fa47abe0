"""Keras's capabilities, and its words for advice."""

from collections.abc import Mapping

from ...capabilities import Framework


def _select_gpu_advice(device: str, variables: Mapping[str, str]) -> str:
    """The advice for the torch backend. The other backends choose the device themselves."""
    if variables.get("KERAS_TORCH_DEVICE", "").startswith("cpu"):
        return "Unset KERAS_TORCH_DEVICE, which tells Keras to use the CPU."
    return (
        'Build and fit the model outside any keras.device("cpu") scope, or set '
        f"KERAS_TORCH_DEVICE={device} before importing Keras."
    )


FRAMEWORK = Framework(
    name="keras",
    packages=("keras", "tf_keras"),
    syncs_each_step=True,
    first_epoch=1,
    validation_options=("validation_freq", "validation_steps"),
    fuse_option="steps_per_execution",
    select_gpu_advice=_select_gpu_advice,
)
