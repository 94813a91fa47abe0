"""Every command and Python snippet of the README and the quick start is read from there and run.

Nothing is downloaded. A tox environment's command runs in this environment, and pip installs the
clone without its dependencies.
"""

import configparser
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.cli.commands import ROOT, environment, write

README = (ROOT / "README.md").read_text(encoding="utf-8")
QUICK_START = (ROOT / "docs/quickstart.md").read_text(encoding="utf-8")
INSTALL_TOX = ["python3 -m venv .venv", ".venv/bin/pip install -q tox"]
TOX = ".venv/bin/tox -e "
SCRIPT_HEADER = "# train.py\n"
BY_NAME = re.compile(r"\b(?:install|add)(?: +-[-\w]+)* +[\"']?utilcallbacks\b")
# As `python`, it gives a script the simulated GPU.
SIMULATING_PYTHON = f"""\
    #!/bin/sh
    SIMULATED_EXAMPLE="$PWD/$1" exec "{sys.executable}" "{ROOT}/examples/launch.py"
"""
SMALL_SCRIPT = """
    import torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.ones(20, 2)):
        model(batch).sum().backward()
        optimizer.step()
"""


def blocks(page):
    """Each fenced block as (language, text). One with no language is output."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page, re.M | re.S)


def commands(text):
    lines = (line.partition(" #")[0] for line in text.splitlines())
    return [command.strip() for line in lines for command in line.split("&&") if command.strip()]


def readme_commands():
    return [
        each for language, text in blocks(README) if language == "sh" for each in commands(text)
    ]


def shell(command, folder, env, status=0):
    done = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == status, f"{command}\n{done.stdout}"
    assert "monitor-degraded" not in done.stdout, done.stdout
    return done.stdout


def with_path(*folders, **variables):
    path = os.pathsep.join(map(str, [*folders, Path(sys.executable).parent, os.environ["PATH"]]))
    return environment(PATH=path, **variables)


def tox_command(name):
    """What `tox -e NAME` runs, with no further arguments."""
    config = configparser.ConfigParser(interpolation=None)
    config.read(ROOT / "tox.ini", encoding="utf-8")
    return config[f"testenv:{name}"]["commands"].replace("{posargs}", "")


class Reader:
    """Types a page's commands in an empty folder, and uses only the copy that they install."""

    def __init__(self, folder, **variables):
        self.folder = folder
        self.installed = folder / "installed"
        self.env = with_path(folder / "bin", self.installed / "bin", **variables)
        self.env["PYTHONPATH"] = str(self.installed)

    def type(self, command):
        if not command.startswith("pip install "):
            return shell(command, self.folder, self.env)
        offline = f"--no-index --no-deps --no-build-isolation --target '{self.installed}'"
        output = shell(f"{command} {offline}", ROOT, self.env)
        (package,) = importlib.metadata.distributions(path=[str(self.installed)])
        self.extras = set(package.metadata.get_all("Provides-Extra"))
        assert set(re.search(r"\[(.*)\]", command)[1].split(",")) <= self.extras
        return output

    def edit(self, diff):
        script = self.folder / "train.py"
        old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", diff, re.M)) for sign in "-+")
        assert script.read_text().count(old) == 1
        script.write_text(script.read_text().replace(old, new))


def test_each_block_and_tox_command_is_of_a_kind_that_this_file_runs():
    assert {language for language, _ in blocks(README)} == {"sh", "python", ""}
    assert {language for language, _ in blocks(QUICK_START)} == {"sh", "python", "diff", ""}
    with_tox = [command for command in readme_commands() if ".venv" in command]
    assert with_tox == [*INSTALL_TOX, TOX + "examples", *INSTALL_TOX, TOX + "tests", TOX + "gpu"]


def test_ci_runs_the_readmes_test_command():
    """It installs tox and runs this very suite, so it cannot be run from within."""
    lines = (ROOT / ".ci/run").read_text().splitlines()
    assert [command for command in (*INSTALL_TOX, TOX + "tests") if command not in lines] == []


def test_the_demo_finds_the_cpu_op_that_the_readme_shows_and_fixes_it():
    output = shell(tox_command("examples"), ROOT, with_path())
    before, after = output.split("--fixed")
    (shown,) = (text for language, text in blocks(README) if not language)
    assert shown.partition("utilcallbacks: epoch")[0] in before
    assert "WARNING [cpu-op]" not in after
    assert "verdict: ran on the GPU (100% of weights and 100% of ops there)" in after
    times = re.findall(r"trained in ([\d.]+) s", output)
    assert output.endswith("took {} s before the fix and {} s after it.\n".format(*times))


def test_the_gpu_check_says_when_there_is_no_gpu():
    output = shell(tox_command("gpu"), ROOT, with_path(CUDA_VISIBLE_DEVICES=""), status=1)
    assert output.startswith("No GPU can be used, so nothing was run")


def test_the_readmes_other_commands(tmp_path):
    write(tmp_path / "train.py", SMALL_SCRIPT)
    reader = Reader(tmp_path)
    output = "".join(reader.type(each) for each in readme_commands() if ".venv" not in each)
    assert "verdict: ran on the CPU" in output
    assert re.search(r"^torch \S+: ", output, re.M)
    (line,) = re.findall(r"^pip install .*", README, re.M)
    assert set(re.findall(r"\[(\w+)\]", line)) <= reader.extras


def test_the_quick_start_from_its_install_line_to_its_report(tmp_path):
    write(tmp_path / "bin/python", SIMULATING_PYTHON).chmod(0o755)
    reader = Reader(tmp_path)
    output = ""
    for language, text in blocks(QUICK_START):
        if language == "sh":
            output += "".join(map(reader.type, commands(text)))
        elif language == "diff":
            reader.edit(text)
        elif text.startswith(SCRIPT_HEADER):
            write(tmp_path / "train.py", text)
    shown = re.search(r"^utilcallbacks: WARNING .*\n(?: .*\n)+", QUICK_START, re.M)[0]
    assert shown in output
    assert "verdict: ran on the GPU (100% of weights and 100% of ops there)" in output
    assert "gone  warning  [cpu-op] cpu-inputs, train.py:15" in output
    assert "train.py:15" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_each_python_snippet_trains_with_a_monitor(tmp_path):
    pytest.importorskip("transformers")
    snippets = [
        write(tmp_path / f"snippet_{number}.py", text).name
        for number, (language, text) in enumerate(blocks(README) + blocks(QUICK_START))
        if language == "python" and not text.startswith(SCRIPT_HEADER)
    ]
    command = f"python -m tests.manual_snippets {' '.join(snippets)}"
    output = shell(command, tmp_path, with_path(CUDA_VISIBLE_DEVICES=""))
    logs = output.split("\n== ")[1:]
    assert [log.count("verdict: ran on the CPU") for log in logs] == [1] * len(snippets), output


@pytest.mark.parametrize(
    ("line", "by_name"),
    [
        ("pip install utilcallbacks", True),
        ("pip install -U --pre 'utilcallbacks[report]'", True),
        ('uv add "utilcallbacks[torch]"', True),
        ('pip install ".[report]"', False),
    ],
)
def test_an_install_by_name_is_recognized(line, by_name):
    assert bool(BY_NAME.search(line)) is by_name


def test_no_page_installs_the_package_by_name_as_it_is_on_no_index():
    folders = ("docs", "benchmarks", "examples", "tests", "tools")
    pages = [
        *ROOT.glob("*.md"),
        *(page for name in folders for page in (ROOT / name).rglob("*.md")),
    ]
    assert ROOT / "docs/quickstart.md" in pages
    assert [page for page in pages if BY_NAME.search(page.read_text(encoding="utf-8"))] == []
