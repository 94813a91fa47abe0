"""Which tests can share a process.

A simulated device and a Keras backend last as long as the process. A folder that needs either is
a bed: it has a `bed.py` that sets the process up, which is imported before its first test module.
Importing a bed's `conftest.py` must change nothing and load no framework, as pytest imports it
also when the bed is skipped.
"""

from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent
TIMING = TESTS / "timing"
BEDS = sorted(path.parent for path in TESTS.rglob("bed.py"))
# They use the one torch device, and share a process with each other and with the tests of no bed.
TORCH_BEDS = [
    TESTS / "integration" / name for name in ("lightning", "transformers", "keras_torch", "cuda")
]
SEPARATE_BEDS = [bed for bed in BEDS if bed not in TORCH_BEDS]


def bed_of(path):
    """The innermost bed that holds `path`, or None."""
    return next((folder for folder in (path, *path.parents) if folder in BEDS), None)


def process_of(path):
    """The bed whose own process `path` needs, or None if it runs in the shared process."""
    bed = bed_of(path)
    return bed if bed in SEPARATE_BEDS else None


def uses_the_torch_device(path):
    """Whether `path` is in a torch bed, or in the bed of the same name in tests/timing."""
    bed = bed_of(path)
    return bed is not None and bed.name in {torch_bed.name for torch_bed in TORCH_BEDS}
