"""The verdict's line about memory."""

import pytest

from utilcallbacks.analysis.memory import MemorySplit
from utilcallbacks.outputs.memory import memory_line


@pytest.mark.parametrize(
    ("activations_is_bound", "is_bound", "ending"),
    [
        (False, False, "activations 100.0 MiB, headroom 900.0 MiB"),
        (True, False, "activations at least 100.0 MiB, headroom 900.0 MiB"),
        (True, True, "activations at least 100.0 MiB, headroom at most 900.0 MiB"),
    ],
    ids=["exact", "gradients may have been absent at the peak", "a sampled peak"],
)
def test_a_bound_is_marked(activations_is_bound, is_bound, ending):
    split = MemorySplit(
        activations_mib=100,
        headroom_mib=900,
        is_bound=is_bound,
        activations_is_bound=activations_is_bound,
    )
    assert memory_line(split).endswith(ending)
