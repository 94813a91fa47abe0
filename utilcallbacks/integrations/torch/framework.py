"""The capabilities of a hand-written torch loop."""

from ...capabilities import Framework

FRAMEWORK = Framework(
    name="loop", packages=("accelerate",), has_loggers=False, runs_user_code_between_epochs=True
)
