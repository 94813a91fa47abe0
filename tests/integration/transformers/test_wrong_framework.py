"""A monitor that is given to another framework says which one to import."""

import copy
import pickle

import pytest

from tests.integration.kit_lightning import QUIET, Net, loader
from tests.integration.transformers.trainer_kit import make
from tests.marks import needs

pytestmark = pytest.mark.simulated  # they use no GPU

MODULES = ["lightning", "keras", "torch", "transformers"]
ASKS_FOR_A_HOOK = needs("lightning", "2.6", "may refuse the class before it asks for a hook")


def monitor_of(module):
    if module == "keras":
        import tests.integration.keras_torch.bed  # noqa: F401 (importing it chooses the backend)
    kind = __import__(f"utilcallbacks.{module}", fromlist=["GPUMonitor"]).GPUMonitor
    return kind(Net()) if module == "torch" else kind()


def to_lightning(monitor):
    from lightning.pytorch import Trainer

    Trainer(**QUIET, accelerator="cpu", max_epochs=1, callbacks=[monitor]).fit(Net(), loader(2))


def to_keras(monitor):
    monitor_of("keras")
    import keras

    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(loss="mse")
    model.fit(keras.ops.ones((2, 1)), keras.ops.ones((2, 1)), callbacks=[monitor], verbose=0)


def to_transformers(monitor):
    make(callbacks=[monitor])


def added_to_transformers(monitor):
    trainer = make()
    trainer.add_callback(monitor)
    trainer.train()


@pytest.mark.parametrize(
    ("module", "give"),
    [
        pytest.param(module, give, marks=[ASKS_FOR_A_HOOK] if give is to_lightning else [])
        for module in MODULES
        for give in (to_lightning, to_keras, to_transformers, added_to_transformers)
        if not give.__name__.endswith(module)
    ],
)
def test_the_error_names_the_right_import(module, give):
    right = give.__name__.rpartition("_")[2]
    with pytest.raises(TypeError, match=f"from utilcallbacks.{right} import GPUMonitor"):
        give(monitor_of(module))


@pytest.mark.parametrize("module", MODULES)
def test_a_missing_attribute_is_otherwise_as_usual(module):
    monitor = monitor_of(module)
    with pytest.raises(AttributeError, match="'GPUMonitor' object has no attribute 'reprot'"):
        _ = monitor.reprot
    assert eval("hasattr(m, 'reprot')", {"m": monitor, "__name__": "keras.src"}) is False
    assert copy.deepcopy(monitor).report is pickle.loads(pickle.dumps(monitor)).report is None
