"""What all commands share: help, errors, colour and odd terminals."""

import io
import sys

import pytest

import utilcallbacks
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


def test_an_ascii_terminal_gets_escapes(tmp_path, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stderr", terminal)
    assert main(["report", str(tmp_path / "café.jsonl")]) == 2
    assert b"caf\\xe9.jsonl" in terminal.buffer.getvalue()


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("no-such", 127, "no-such: command not found."),
        ("./train.py", 126, "./train.py: Permission denied."),
        ("HF_TOKEN=swordfish", 127, "HF_TOKEN=***: command not found."),
    ],
)
def test_a_command_that_cannot_start(command, code, cause, nvml, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    assert main(["run", "--output-dir", "out", "--", command]) == code
    assert capsys.readouterr().err == f"utilcallbacks: error: {cause}\n"
    assert list((tmp_path / "out").iterdir()) == []
