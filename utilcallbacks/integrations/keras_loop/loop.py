"""Adds what Keras can tell to the passes of a hand-written loop."""

from functools import partial

from typing_extensions import override

from ...engines.for_keras import create_loop_engine
from ...monitor.base import NewRun
from ...runtime.sites import Sources
from ..keras.loop import find_job, time_saving
from ..passes.loop import Pass, PassLoop
from .framework import FRAMEWORK
from .models import Models


class KerasHandLoop(PassLoop):
    """Follows a loop over Keras models, whose steps are the user's own code."""

    def __init__(self, models: Models, new_run: NewRun) -> None:
        self._models = models
        model = models.as_one()
        sources = Sources(*models.models)
        engine = create_loop_engine(model, models.optimizers, sources)
        run = new_run(
            framework=FRAMEWORK.name,
            engine=engine,
            sources=sources,
            find_job=partial(find_job, model, engine),
        )
        super().__init__(run)

    @override
    def start(self) -> None:
        for model in self._models.models:
            self._attempt(time_saving, self._run, model)
        super().start()

    @override
    def _before_step(self, current: Pass, batch: object) -> None:
        if current.batches == 1 and current.mode == "train" and isinstance(current.loader, range):
            self._run.input_is_not_timed()  # it counts the steps, and each gets its own batch
