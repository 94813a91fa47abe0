"""docs/findings/ and docs/api/ follow the docstrings, and those say what a reader needs."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import utilcallbacks
from tools.docs import api
from tools.docs.__main__ import DOCS, generated, write
from utilcallbacks.rules import codes
from utilcallbacks.rules.core.registry import module_of, rules

BLOCK = r"```(?:python|sh)\n([^`]*)```"
BEFORE_AND_AFTER = re.compile(rf"^Before\b.*:\n\n{BLOCK}\n\nAfter\b.*:\n\n{BLOCK}", re.MULTILINE)
SECTIONS = ["Why it matters", "How to fix it", "When it is reported"]
each_code = pytest.mark.parametrize("code", codes())


@pytest.fixture(scope="module")
def folders():
    return generated()


def pages_in(folder):
    return {file.name: file.read_text(encoding="utf-8") for file in folder.glob("*.md")}


@pytest.mark.parametrize("name", ["findings", "api"])
def test_the_committed_pages_are_current(folders, name):
    assert pages_in(DOCS / name) == folders[name], "Run: python -m tools.docs"


def test_writing_removes_a_page_that_has_no_source(folders, tmp_path):
    (tmp_path / "findings").mkdir()
    (tmp_path / "findings" / "removed-code.md").touch()
    write(tmp_path)
    assert {name: pages_in(tmp_path / name) for name in folders} == folders


def test_generating_imports_no_framework():
    source = "import sys, tools.docs.__main__ as docs; docs.generated(); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", source], cwd=DOCS.parent, capture_output=True, text=True
    )
    imported = set(done.stdout.split())
    assert "griffe" in imported, done.stderr
    assert not imported & {"torch", "lightning", "keras", "tensorflow", "jax", "transformers"}
    assert done.stderr == ""  # where Griffe warns of a docstring that contradicts its signature


@pytest.mark.parametrize("name", ["findings", "api"])
def test_every_python_block_compiles(folders, name):
    for file_name, page in folders[name].items():
        blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        assert blocks or file_name == "index.md"
        for block in blocks:
            compile(block, file_name, "exec")


@each_code
def test_a_rule_has_the_usual_sections(code):
    headings = re.findall(r"^## (.*)", module_of(code).__doc__, re.MULTILINE)
    assert headings[: len(SECTIONS)] == SECTIONS


@each_code
def test_a_rule_shows_the_code_before_and_after_its_fix(code):
    docstring = module_of(code).__doc__
    pairs = BEFORE_AND_AFTER.findall(docstring)
    assert len(pairs) == len(re.findall(r"^Before[,:]", docstring, re.MULTILINE)) > 0
    assert [before for before, after in pairs if before == after] == []


@each_code
def test_a_rule_lists_exactly_its_causes(code):
    listed = module_of(code).__doc__.partition("\n## Causes\n")[2]
    heads = re.findall(r"^- (`.*?):", listed, re.MULTILINE)
    assert sorted(re.findall(r"`(.*?)`", " ".join(heads))) == sorted(rules()[code].causes)


@each_code
def test_an_ignore_comment_names_the_code_of_its_page(code):
    comments = re.findall(r"# utilcallbacks: ignore\[(.*?)\]", module_of(code).__doc__)
    for comment in comments:
        assert code in comment.split(", ")
        assert set(comment.split(", ")) <= set(codes())


def test_every_top_level_module_with_exports_has_a_page():
    def exports(file):
        nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        return any(isinstance(node, ast.Name) and node.id == "__all__" for node in nodes)

    files = filter(exports, Path(utilcallbacks.__file__).parent.glob("*.py"))
    modules = {f"utilcallbacks.{file.stem}".removesuffix(".__init__") for file in files}
    assert "utilcallbacks.lightning" in modules
    assert modules <= set(api.MODULES.values())


@pytest.mark.parametrize("name", ["EpochReport", "Finding", "RankReport", "Verdict"])
def test_the_reference_describes_every_field(folders, name):
    entry = folders["api"]["utilcallbacks.md"].split(f"\n## `{name}`\n")[1].split("\n## ")[0]
    fields = list(inspect.signature(getattr(utilcallbacks, name)).parameters)
    assert re.findall(r"^- `(\w+)`", entry, re.MULTILINE) == fields


def test_the_reference_has_inherited_members_and_no_hooks(folders):
    def members(page):
        return re.findall(r"^### `GPUMonitor\.(\w+)`", folders["api"][page], re.MULTILINE)

    assert members("torch.md") == ["report", "reports", "epoch", "validation"]
    assert members("transformers.md") == ["report", "reports"]
