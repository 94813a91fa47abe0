"""The capabilities of Hugging Face's Trainer, and its words for advice."""

from collections.abc import Mapping

from ...capabilities import Framework


def _select_gpu_advice(device: str, variables: Mapping[str, str]) -> str:
    return (
        "Drop use_cpu=True from TrainingArguments, and any ACCELERATE_USE_CPU or --cpu that "
        "tells Accelerate to use the CPU."
    )


FRAMEWORK = Framework(
    name="transformers",
    # transformers itself also has the models and tokenizers that other frameworks' steps call.
    packages=(),
    progress_bar="ProgressCallback",
    refresh_advice="Raise logging_steps in TrainingArguments, or set disable_tqdm=True.",
    checkpoint_option="save_steps in TrainingArguments",
    logging_option="logging_steps in TrainingArguments",
    validation_options=("eval_steps in TrainingArguments", "a smaller eval_dataset"),
    fuse_option="torch_compile=True in TrainingArguments",
    multi_gpu_advice="start the script with torchrun or accelerate launch",
    select_gpu_advice=_select_gpu_advice,
    more_workers_advice="Set dataloader_num_workers={workers} and "
    "dataloader_persistent_workers=True in TrainingArguments.",
    persistent_workers_advice="Set dataloader_persistent_workers=True in TrainingArguments.",
    pin_memory_advice='Set dataloader_pin_memory=True and accelerator_config={"non_blocking": '
    "True} in TrainingArguments.",
)
