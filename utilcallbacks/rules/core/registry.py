"""Finds the rules: the `RULE` of each module in `rules/`."""

import functools
import importlib
from collections.abc import Mapping
from types import ModuleType

from .. import codes
from .rule import Rule


def module_of(code: str) -> ModuleType:
    """The module that holds the rule for one of `codes()`."""
    return importlib.import_module(f"..{code.replace('-', '_')}", __package__)


@functools.cache
def rules() -> Mapping[str, Rule]:
    """Every rule by its code, in the order in which they run."""
    found = []
    for code in codes():
        module = module_of(code)
        rule = getattr(module, "RULE", None)
        if not isinstance(rule, Rule) or rule.code != code:
            raise TypeError(f"{module.__name__} must define RULE = Rule(code={code!r}, ...).")
        found.append(rule)
    return {rule.code: rule for rule in sorted(found, key=lambda rule: rule.order)}


def rule_for(code: str) -> Rule:
    """The rule for a code. An unknown code, as from a rank on a later release, has the defaults."""
    return rules().get(code) or Rule(code=code)
