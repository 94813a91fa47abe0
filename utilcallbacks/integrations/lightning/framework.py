"""Lightning's capabilities, and its words for advice."""

from collections.abc import Mapping

from ...capabilities import Framework, LoggedValues


def _select_gpu_advice(device: str, variables: Mapping[str, str]) -> str:
    accelerator = "gpu" if device in ("cuda", "mps") else device
    return f'Set the Trainer\'s accelerator, as in Trainer(accelerator="{accelerator}").'


FRAMEWORK = Framework(
    name="lightning",
    packages=("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
    logged_values=LoggedValues(
        progress_bar="ProgressBar",
        progress_bar_advice="Log them without prog_bar=True, or with on_step=False and "
        "on_epoch=True.",
        logger_advice="Raise the Trainer's log_every_n_steps.",
    ),
    validation_options=("check_val_every_n_epoch", "limit_val_batches"),
    multi_gpu_advice="give the Trainer more devices",
    select_gpu_advice=_select_gpu_advice,
)
