import pytest

from tests.integration.kit import run_script


def test_the_package_imports_no_framework(tmp_path):
    done = run_script(tmp_path, "import sys, utilcallbacks; print(*sys.modules)")
    heavy = {"torch", "lightning", "pytorch_lightning", "keras", "tensorflow", "jax", "numpy"}
    assert "utilcallbacks" in done.stdout.split()
    assert not heavy & set(done.stdout.split())


@pytest.mark.parametrize("adapter", ["lightning", "keras", "torch"])
def test_an_adapter_without_its_framework_gives_the_command(tmp_path, adapter):
    source = f"""
        import sys
        sys.modules.update(dict.fromkeys(["torch", "lightning", "pytorch_lightning", "keras"]))
        try:
            import utilcallbacks.{adapter}
        except ImportError as error:
            print(error)
    """
    assert "pip install" in run_script(tmp_path, source).stdout
