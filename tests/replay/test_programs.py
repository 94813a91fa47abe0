"""Diagnoses the recorded runs of the benchmark of real programs again. README.md describes them."""

from pathlib import Path

import pytest

from benchmarks.programs import catalog, score, suite, tables

ARCHIVE = suite.archive(Path(__file__).parent)
EXPECTED = ARCHIVE.read_listing()

# These are listed by name, so that rewriting programs.txt cannot accept a new one unnoticed.
KNOWN_WRONG_TOP_CAUSES = [
    "motion_anomaly_mode",
    "segmentation_progress_bar",
    "leaves_three_warps",
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    ARCHIVE.unpack(folder)
    return folder


@pytest.fixture(scope="module")
def results(root):
    return suite.results(catalog.programs(), root)


@pytest.fixture(scope="module")
def listing(results, root):
    return tables.listing(results, root)


def test_every_program_is_recorded_and_listed(root, listing):
    assert suite.unfinished(catalog.programs(), root) == []
    assert {folder.name for folder in root.iterdir()} == listing.keys() == EXPECTED.keys()


@pytest.mark.parametrize("run", EXPECTED)
def test_a_run_has_its_expected_findings(run, listing):
    assert listing[run] == EXPECTED[run]


def test_the_only_wrong_top_causes_are_the_known_ones(results):
    assert [one.program.name for one in results if one.wrong_top] == KNOWN_WRONG_TOP_CAUSES


def test_no_warning_is_false_or_overstated(results):
    assert [one.program.name for one in results if one.bad_warnings] == []


def test_the_median_cost_meets_its_target(results):
    assert score.summary(results).median_error <= score.MAX_MEDIAN_ERROR
