"""The real clients of TensorBoard, W&B and MLflow, offline, and what they have stored."""

import json
from contextlib import contextmanager

import pytest

from tests.marks import needs

needs_wandb = needs("wandb", "0.18", "is not tested")
needs_mlflow = needs("mlflow-skinny", "2.12", "has no callback for Keras 3")


def board_values(folder):
    """Each tag's steps and values in the event files under `folder`."""
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    found = {}
    for file in sorted(folder.rglob("events.out.*")):
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                item = make_ndarray(value.tensor).tolist()
                found.setdefault(value.tag, []).append((event.step, item))
    return found


@contextmanager
def offline_wandb(folder):
    """A W&B run that keeps its files in `folder`."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(folder))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = wandb.Settings(console="off", silent=True, x_disable_stats=True)
        try:
            with wandb.init(mode="offline", settings=settings) as run:
                yield run
        finally:
            wandb.teardown()


def wandb_summary(run):
    return json.loads(json.dumps(dict(run.summary), default=dict))


@contextmanager
def local_mlflow(folder):
    """The `mlflow` module, with a store in `folder`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        patch.setenv("MLFLOW_TRACKING_URI", (folder / "mlruns").as_uri())
        import mlflow

        yield mlflow
