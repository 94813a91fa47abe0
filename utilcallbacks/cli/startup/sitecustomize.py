"""Runs at the start of every Python under `utilcallbacks run`, which puts this folder on its path.

That may be any Python, from 2.7 on, with or without our package. So this file keeps to old syntax
and the standard library, and imports the package only once a framework has been imported.
"""

# ruff: noqa: UP004, UP024, UP036
# mypy: ignore-errors

import os
import sys

_FRAMEWORKS = (
    "torch",
    "accelerate.data_loader",
    "lightning.fabric.wrappers",
    "lightning_fabric.wrappers",
    "lightning.pytorch",
    "pytorch_lightning",
    "transformers.trainer",
    "keras",
    "tf_keras",
)


def _attach(module):
    """Give the fits of a framework a monitor, or leave a note that says why that failed."""
    try:
        from utilcallbacks.cli.attach import attach

        attach(module)
    except Exception as error:
        interrupts = sys.modules.get("utilcallbacks.runtime.interrupts")
        if interrupts and interrupts.from_signal_handler(error):
            raise
        _leave_note(error)


def _leave_note(error):
    """Write the error where `utilcallbacks run` looks, so that it can say why no monitor ran."""
    try:
        with open(os.path.join(os.environ["UTILCALLBACKS_RUN"], "unattached"), "w") as note:
            note.write(sys.executable + " could not load the monitor (" + repr(error) + ")")
    except (KeyError, ValueError, EnvironmentError):
        pass


class _Loader(object):
    """Wraps a framework's loader, to attach the monitor once the module has run."""

    def __init__(self, loader):
        self._loader = loader

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def exec_module(self, module):
        if module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _attach(sys.modules.get(module.__name__, module))


class _Finder(object):
    """Finds a framework through the other finders, and wraps its loader.

    They may ask this one in their turn, so it keeps track of the names that it is asking about.
    """

    def __init__(self):
        self._asking = set()

    def find_spec(self, name, path=None, target=None):
        if name not in _FRAMEWORKS or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec


def _run_shadowed_sitecustomize():
    """Run the `sitecustomize` that this one hides, if the user or the distribution has one."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", None) not in (None, "sitecustomize"):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 4):
        sys.meta_path.insert(0, _Finder())
        for _name in _FRAMEWORKS:
            if _name in sys.modules:  # a .pth file has imported it
                _attach(sys.modules[_name])
    _run_shadowed_sitecustomize()
