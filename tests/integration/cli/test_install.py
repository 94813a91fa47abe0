"""The package as a newcomer gets it: installed in a clean environment, away from the checkout."""

import importlib.metadata
import json
import shutil
import subprocess
import sys
import venv

import pytest

from tests.integration.cli.commands import ROOT, environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl")).as_uri()


def repository(folder):
    """Return the URL of the checkout, which holds what is committed."""
    return f"git+{ROOT.as_uri()}"


IN_A_CHECKOUT = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")


@pytest.mark.parametrize("source", [wheel, pytest.param(repository, marks=IN_A_CHECKOUT)])
def test_an_example_and_every_command(source, tmp_path):
    url = source(tmp_path / "dist")
    home = tmp_path / "clean env"
    venv.create(home, with_pip=True, symlinks=True)
    env = environment()
    del env["PYTHONPATH"]
    env["PATH"] = f"{home / 'bin'}:{env['PATH']}"

    def shell(command, codes=(0,)):
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode in codes and "Traceback" not in done.stderr, done.stderr
        return done

    shell(f"pip install --no-compile '{url}'")
    files = shell("pip show --files --verbose utilcallbacks").stdout
    assert ".pth" not in files and "callbacks_factory" not in files
    version = shell("utilcallbacks --version").stdout
    assert version.startswith("utilcallbacks ")
    assert shell("python -m utilcallbacks --version").stdout == version
    assert "None of torch" in shell("utilcallbacks doctor").stdout
    ran = shell("utilcallbacks run --output-dir plain -- sh -c 'exit 3'", [3])
    assert "Placement was not seen" in ran.stderr
    assert "plotly" in shell("utilcallbacks report plain --html page.html", [2]).stderr

    # The very torch of this environment, which its package index is known to have.
    torch = importlib.metadata.version("torch").partition("+")[0]
    shell(f"pip install --no-compile torch=={torch}")
    shell("pip install --no-compile scikit-learn 'utilcallbacks[lightning,report]'")  # its extras
    shutil.copy(ROOT / "examples" / "digits_loop.py", tmp_path)
    lines = (ROOT / "examples" / "digits_lightning.py").read_text().splitlines(keepends=True)
    (tmp_path / "unchanged.py").write_text("".join(x for x in lines if "GPUMonitor" not in x))

    assert "utilcallbacks" not in shell("python unchanged.py").stderr
    for folder, script in (("a", "unchanged.py"), ("b", "digits_loop.py")):
        ran = shell(f"utilcallbacks run --output-dir {folder} -- python {script}")
        assert "validation accuracy" in ran.stdout and ran.stderr.count("verdict: ran on") == 1
    (found,) = json.loads(shell("utilcallbacks doctor --json", [0, 1]).stdout)["frameworks"]
    assert found["name"] == "torch" and found["device"]
    assert len(json.loads(shell("utilcallbacks report a --json").stdout)["epochs"]) == 3
    shell("utilcallbacks report b --html page.html")
    assert "ran on the" in (tmp_path / "page.html").read_text(encoding="utf-8").lower()
    assert "step" in shell("utilcallbacks compare a b").stdout.lower()
