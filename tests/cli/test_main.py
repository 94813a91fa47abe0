"""What all commands share: help, errors, colour and odd terminals."""

import os
import subprocess
import sys

import pytest

import utilcallbacks
from tests.cli.commands import CLI, cli, environment
from utilcallbacks.cli.main import main
from utilcallbacks.cli.terminal import console


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"utilcallbacks {utilcallbacks.__version__}\n"


@pytest.mark.parametrize("command", ["doctor", "run", "report", "compare"])
def test_each_command_is_listed_and_has_help(command, capsys):
    assert main(["--help"]) == 0
    assert command in capsys.readouterr().out
    assert main([command, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"usage: utilcallbacks {command}")


@pytest.mark.parametrize("arguments", [[], ["docter"], ["doctor", "--jsn"]])
def test_a_wrong_command_line_gives_the_usage(arguments, capsys):
    assert main(arguments) == 2
    assert "usage: utilcallbacks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["report", "{tmp}/absent.jsonl"], "absent.jsonl"),
        (["report", "{tmp}/file"], "file"),
        (["run"], "needs a command"),
        (["run", "--output-dir", "{tmp}/file", "--", "true"], "--output-dir must be a folder"),
        (["run", "--output-dir", "{tmp}/file/below", "--", "true"], "Not a directory"),
        (["doctor", "caffe"], "Valid: torch, tensorflow, jax"),
        (["doctor", "--timeout", "nan"], "above 0"),
    ],
)
def test_an_error_is_one_line_that_names_its_cause(arguments, cause, tmp_path, capsys):
    (tmp_path / "file").write_text("not a record\n")
    assert main([argument.format(tmp=tmp_path) for argument in arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("utilcallbacks: error: ") and cause in line


@pytest.mark.parametrize(("no_color", "styled"), [("1", False), ("", True)])
def test_no_color_turns_every_style_off(no_color, styled, monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": no_color}.items():
        monkeypatch.setenv(name, value)
    console().print("text", style="bold red")
    assert ("\x1b" in capsys.readouterr().out) == styled


def test_text_is_printed_as_it_is(capsys):
    text = "[cpu-op] [/] :smile: " + "/a long path" * 30
    console().print(text)
    assert capsys.readouterr().out == text + "\n"


def test_an_ascii_terminal_gets_escapes(tmp_path):
    done = cli("report", tmp_path / "café.jsonl", env=environment(PYTHONIOENCODING="ascii"))
    assert done.returncode == 2 and "caf\\xe9.jsonl" in done.stderr


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    cli("run", "--output-dir", tmp_path, "--", "true")
    read, write = os.pipe()
    os.close(read)
    done = cli("report", tmp_path, capture_output=False, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, "")


def test_no_framework_is_imported():
    done = cli("--help", start=[sys.executable, "-X", "importtime", *CLI[1:]])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "utilcallbacks.cli.run" in imported
    assert not imported & {"torch", "keras", "tensorflow", "jax", "lightning", "plotly"}
