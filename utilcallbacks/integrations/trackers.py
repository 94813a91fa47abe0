"""Writes the findings and the verdict, as text, through the clients of experiment trackers."""

import textwrap
from typing import Any

_MAX_MLFLOW_TAG = 5000  # characters; a longer one is refused
_CUT = "\n[cut short: see the log]"


def tag(key: str) -> str:
    return f"utilcallbacks/{key}"


def as_markdown(text: str) -> str:
    """For TensorBoard: a code block, in which the user's names and source stay text."""
    return textwrap.indent(text, "    ")


def to_wandb(run: Any, key: str, text: str) -> None:
    """Sets it in the run's summary, which unlike `log` leaves W&B's count of steps alone."""
    run.summary[tag(key)] = text


def to_mlflow(client: Any, run_id: str, key: str, text: str) -> None:
    """Sets it as a tag, which unlike an artifact needs no access to a second store."""
    if len(text) > _MAX_MLFLOW_TAG:
        text = text[: _MAX_MLFLOW_TAG - len(_CUT)] + _CUT
    client.set_tag(run_id, tag(key), text)
