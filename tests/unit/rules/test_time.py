from tests.unit.rules.builder import phase, window  # noqa: F401
