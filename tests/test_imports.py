"""What may import what."""

import re

import pytest

from tests.integration.kit import ROOT, run_script


def test_the_package_imports_no_framework(tmp_path):
    done = run_script(tmp_path, "import sys, utilcallbacks; print(*sys.modules)")
    heavy = {"torch", "lightning", "pytorch_lightning", "keras", "tensorflow", "jax", "numpy"}
    assert "utilcallbacks" in done.stdout.split()
    assert not heavy & set(done.stdout.split())


@pytest.mark.parametrize("integration", ["lightning", "keras", "torch", "transformers"])
def test_an_integration_without_its_framework_gives_the_command(tmp_path, integration):
    source = f"""
        import sys
        frameworks = ["torch", "lightning", "pytorch_lightning", "keras", "transformers"]
        sys.modules.update(dict.fromkeys(frameworks))
        try:
            import utilcallbacks.{integration}
        except ImportError as error:
            print(error)
    """
    assert "pip install" in run_script(tmp_path, source).stdout


@pytest.mark.parametrize("folder", ["utilcallbacks", "tools", "examples", "benchmarks"])
def test_only_tests_import_the_tests(folder):
    """It reads the text, so that it also covers scripts that are kept in strings."""
    files = list((ROOT / folder).rglob("*.py"))
    imports = re.compile(r"\b(from|import) tests\b[. \n]|[\"']tests\.\w")
    assert files
    assert [file for file in files if imports.search(file.read_text())] == []
