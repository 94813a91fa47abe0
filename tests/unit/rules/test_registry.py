"""A new finding is one file, a new framework is one folder, and neither needs a list edited."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import utilcallbacks
from tests.unit.rules.builder import run_of
from utilcallbacks.capabilities import EngineTraits, Framework

ROOT = Path(__file__).parents[3]
NEW_RULE = '''
    """The model has very few weights."""

    from ..records.findings import Finding
    from .core.rule import Check, Rule


    def check(context):
        if context.run.placement.weights < 10_000:
            yield Finding(code="tiny-model", severity="warning", message="It is tiny.")


    RULE = Rule(code="tiny-model", checks=(Check(check),))
'''


@pytest.fixture
def package(tmp_path):
    """A copy of the package, for a test to add files to."""
    source = Path(utilcallbacks.__file__).parent
    return shutil.copytree(source, tmp_path / "utilcallbacks")


def add(file, source):
    file.parent.mkdir(exist_ok=True)
    file.write_text(textwrap.dedent(source), encoding="utf-8")


def python(source, folder=ROOT):
    """Runs `source` in a new process, with the package that is in `folder`."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join((str(folder), str(ROOT)))},
        capture_output=True,
        text=True,
    )


def test_a_new_file_is_a_new_finding(package):
    add(package / "rules" / "tiny_model.py", NEW_RULE)
    source = """
        from tests.unit.rules.builder import run_of
        from tools.docs import findings
        from utilcallbacks.monitor.options import parse
        from utilcallbacks.rules.core.policy import fails, is_settled
        from utilcallbacks.rules.diagnose import diagnose

        options = parse({"ignore": "tiny-model", "fail_on": "tiny-model"})
        run = run_of()
        (finding,) = diagnose(run)
        assert is_settled(finding, run, True) and fails(finding, options.fail_on)
        assert diagnose(run_of(ignore=options.ignore)) == []
        pages = findings.pages()
        assert "The model has very few weights." in pages["tiny-model.md"]
        assert "(tiny-model.md) | The model has very few weights. |" in pages["index.md"]
        print(finding.code)
    """
    done = python(source, package.parent)
    assert done.stdout == "tiny-model\n", done.stderr


def test_a_file_that_is_not_named_for_its_code_is_refused(package):
    add(package / "rules" / "small_model.py", NEW_RULE)
    done = python("import utilcallbacks.rules.diagnose", package.parent)
    assert "small_model must define RULE = Rule(code='small-model', ...)" in done.stderr


def test_a_new_folder_is_a_new_framework_or_engine(package):
    add(package / "integrations" / "other" / "__init__.py", "")
    add(
        package / "integrations" / "other" / "framework.py",
        """
        from ...capabilities import Framework

        FRAMEWORK = Framework(
            name="other", packages=("other",), more_workers_advice="Set loader_workers={workers}."
        )
        """,
    )
    add(package / "engines" / "mlx" / "__init__.py", "")
    add(
        package / "engines" / "mlx" / "traits.py",
        """
        from ...capabilities import EngineTraits

        TRAITS = EngineTraits(name="mlx", title="MLX")
        """,
    )
    source = """
        from tests.unit.rules.builder import phase, run_of, training
        from utilcallbacks.records.setup import Pipeline
        from utilcallbacks.rules.diagnose import diagnose
        from utilcallbacks.runtime.file_names import FRAMEWORKS

        assert "other" in FRAMEWORKS
        loader = Pipeline("train", "dataloader", workers=0)
        steps = training(phase("input", 7, waits=100))
        run = run_of(loader, steps, adapter="other", engine="mlx")
        print(diagnose(run)[0].advice, run.engine.title)
    """
    done = python(source, package.parent)
    assert done.stdout == "Set loader_workers=4. MLX\n", done.stderr


@pytest.mark.parametrize("name", ["", "unheard-of", "keras_model", "..cli.main"])
def test_an_unknown_name_in_a_record_gets_the_defaults(name):
    run = run_of(adapter=name, engine=name)
    assert run.framework == Framework(name=name)
    assert run.engine == EngineTraits(name=name, title=name)


def test_the_rules_and_capabilities_import_no_framework():
    done = python("import sys, utilcallbacks.rules.diagnose; print(*sys.modules)")
    imported = set(done.stdout.split())
    assert "utilcallbacks.engines.jax.traits" in imported, done.stderr
    assert not imported & {"torch", "lightning", "pytorch_lightning", "keras", "tensorflow", "jax"}


def test_checking_an_option_imports_no_rule():
    source = """
        import sys
        from utilcallbacks.monitor.options import parse

        parse({"ignore": "cpu-op"})
        print([name for name in sys.modules if name.startswith("utilcallbacks.rules.")])
    """
    done = python(source)
    assert done.stdout == "[]\n", done.stderr
