"""`tox -e gpu`: the hardware scenarios and short benchmarks on a GPU, ending in one summary."""
