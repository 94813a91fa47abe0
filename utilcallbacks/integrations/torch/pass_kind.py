"""Guesses whether a pass over a loader trains or validates."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from . import private


class PassKind:
    """Tells validation from training by the grad mode, the eval mode and the loader.

    Eval mode alone proves nothing: people train in it, to freeze BatchNorm or by oversight.
    """

    def __init__(self, models: Sequence[Any], has_optimizer: bool) -> None:
        self._models = models
        self._trains = has_optimizer
        self._trains_in_eval = False
        self._trained_in_train_mode = False
        self._trained_on: list[weakref.ref[Any]] = []  # the loaders
        self._watched_weights: list[tuple[Any, int]] = []
        self._expects_no_graph = False

    @property
    def in_eval(self) -> bool:
        return not any(model.training for model in self._models)

    @property
    def has_turned_to_eval(self) -> bool:
        """Whether a model that trains in train mode is in eval mode now. Any thread may ask."""
        return self._trained_in_train_mode and not self._trains_in_eval and self.in_eval

    def validates(self, loader: Any) -> bool:
        """Guesses, at the start of a pass. A loop that only ever infers has epochs too."""
        self._watched_weights = []
        if not torch.is_grad_enabled():
            return self._trains
        if not self.has_turned_to_eval or self._has_trained_on(loader):
            return False
        every = (w for model in self._models for w in torch.nn.Module.parameters(model))
        weights = (weight for weight in every if weight.requires_grad)
        self._watched_weights = [(weight, private.writes(weight)) for weight in weights][-8:]
        return True

    def validates_after_all(self, has_graph: bool) -> bool:
        """Guesses again after a first step, as for an evaluation on the training set."""
        self._expects_no_graph = self.has_turned_to_eval and not has_graph
        return self._expects_no_graph

    def guessed_wrong(self, has_graph: bool) -> bool:
        """Whether a pass that was taken for validation trains, going by its latest step."""
        has_changed = any(private.writes(w) != before for w, before in self._watched_weights)
        if has_changed or (self._expects_no_graph and has_graph):
            self._trains_in_eval = True
            self.validation_end()
            return True
        return False

    def validation_end(self) -> None:
        self._watched_weights = []
        self._expects_no_graph = False

    def note_training(self, loader: Any) -> None:
        """Learns what training looks like here. Call it after the first step of an epoch."""
        if torch.is_grad_enabled():
            self._trains = True
            self._trained_in_train_mode |= not self.in_eval
            if hasattr(type(loader), "__weakref__") and not self._has_trained_on(loader):
                alive = [known for known in self._trained_on if known() is not None]
                self._trained_on = [*alive, weakref.ref(loader)]

    def _has_trained_on(self, loader: Any) -> bool:
        return any(known() is loader for known in self._trained_on)
