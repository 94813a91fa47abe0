"""The `-m gpu` scenarios that the stand-in cannot run. On a card they all do."""

import pytest

# A part of the test's id, and what is lacking.
_LACKS = (
    ("test_a_straggler_under_nccl", "has no NCCL"),
    ("test_a_fault_is_one_warning_at_its_line[eigenvalues", "has no cuSOLVER, for eigvals"),
    ("test_built_in_layers_called_from_the_users_code", "has no cuSOLVER, for a GRU's first QR"),
    ("test_the_calls_that_wait_are_those_that_waited", "has no cuFFT and no cuSOLVER"),
    ("test_a_graph_that_is_captured_in_a_traced_step_replays", "computes nothing in a replay"),
    ("test_inductor_gives_the_same_weights", "computes nothing in a Triton kernel"),
    ("test_reading_the_memory_cap_leaves", "runs torch.cuda, whose `device` class this replaces"),
)


def skip_what_it_cannot_model(items: list[pytest.Item]) -> None:
    for item in items:
        for part, lack in _LACKS:
            if part in item.nodeid:
                item.add_marker(pytest.mark.skip(reason=f"the stand-in for CUDA {lack}"))
