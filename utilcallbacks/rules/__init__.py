"""The rules, which turn a run's evidence into findings.

Each module in this folder is one finding code: `host_sync.py` is `host-sync`. It holds a `RULE`,
and its docstring is its page of the docs. Everything else is in a subfolder:

- `core/` says what a rule is, finds the rules, and answers questions about a finding.
- `shared/` has the wording and the checks that several rules use.
- `diagnose/` runs the rules, weighs causes against their symptoms, and gives the verdict.
"""

import functools
import pkgutil


@functools.cache
def codes() -> tuple[str, ...]:
    """Every finding code, in alphabetical order. No rule is imported to list them."""
    modules = (module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)
    return tuple(sorted(name.replace("_", "-") for name in modules))
