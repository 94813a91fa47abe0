"""The base classes of everything in a record, and `Site`, a line of the user's source."""

from pathlib import PureWindowsPath
from typing import Literal

import msgspec
from msgspec.structs import force_setattr
from typing_extensions import Self

from .masking import mask_code

Mode = Literal["train", "validation"]
# A part of a framework that the training thread can be in.
Component = Literal[
    "backward",
    "optimizer",
    "offloading",  # moving weights or gradients that are kept off the GPU
    "grad-scaler",
    "progress-bar",  # reading the values that it shows
    "logger",  # reading the values that it is given
    "logged-number",  # making a tensor of a Python number that is logged
    "nan-filter",  # checking each loss before it is added to the logged one
    "download",  # copying a tensor to the host, as in order to save it
    "replicas",  # waiting for the threads on which DataParallel runs the forward pass
    "graph",  # running a TensorFlow graph or op
    "loop",
]


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """A value inside an entry.

    A field that is added after a release needs a default, so that older records still load.
    """

    def __deepcopy__(self, memo: object) -> Self:
        """It is frozen, so a copy of a `Run` can share it."""
        return self


class Entry(Part, frozen=True, tag_field="type"):
    """One line of a record. Each subclass gives its own `tag`."""


class Site(Part, frozen=True):
    """A line of the user's code."""

    file: str  # an absolute path, or a notebook's "Cell In[3]"
    line: int
    function: str = ""
    text: str = ""
    ignored: tuple[str, ...] = ()  # codes in a `# utilcallbacks: ignore[...]` comment; "*" is all

    def __post_init__(self) -> None:
        """Mask secrets in the text.

        This also runs as a record is read, because an earlier release wrote its lines unmasked.
        """
        force_setattr(self, "text", mask_code(self.text))

    def __str__(self) -> str:
        return f"{PureWindowsPath(self.file).name}:{self.line}"  # splits at both kinds of slash
