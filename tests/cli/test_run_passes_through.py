"""A command under `run` behaves as it does alone."""

import os
import pty
import signal
import subprocess
import sys
import time
import venv

import psutil
import pytest

from tests.cli.commands import CLI, ROOT, cli, environment, write

COUNTS_SIGNALS = """
import signal, sys, time
got = []
signal.signal(int(sys.argv[1]), lambda *_: got.append(1))
print("ready", flush=True)
while not got:
    time.sleep(0.001)
time.sleep(0.5)
print("got", len(got))
sys.exit(7)
"""


def default_signals():
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def started(*command):
    process = subprocess.Popen(
        [*CLI, "run", "--", *map(str, command)], env=environment(), text=True,
        stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True,
        preexec_fn=default_signals,
    )  # fmt: skip
    first = process.stdout.readline()
    time.sleep(0.2)
    return process, first


def test_input_output_arguments_and_exit_code():
    script = 'cat; printf "%s|" "$@"; echo warned >&2; exit 42'
    arguments = ["--help", "--", "a b", "", "--output-dir"]
    done = cli("run", "--", "sh", "-c", script, "sh", *arguments, input=b"\xff\0in ", text=False)
    assert (done.returncode, done.stdout) == (42, b"\xff\0in --help|--|a b||--output-dir|")
    assert done.stderr.startswith(b"warned\n") and b"Placement was not seen" in done.stderr


def test_a_command_that_cannot_start(tmp_path):
    script = write(tmp_path / "train.py", "")
    for command, code, cause in (("no-such", 127, "not found"), (script, 126, "Permission denied")):
        done = cli("run", "--output-dir", tmp_path / "out", "--", command)
        (line,) = done.stderr.splitlines()
        assert done.returncode == code and cause in line
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("number", "send"),
    [
        (signal.SIGINT, os.kill),
        (signal.SIGINT, os.killpg),
        (signal.SIGTERM, os.kill),
        (signal.SIGTERM, os.killpg),
        (signal.SIGUSR1, os.kill),
    ],
)
def test_a_signal_arrives_once(number, send):
    process, _ = started(sys.executable, "-c", COUNTS_SIGNALS, int(number))
    send(process.pid, number)
    out, err = process.communicate(timeout=30)
    assert (process.returncode, out) == (7, "got 1\n") and "Traceback" not in err


def test_ctrl_c_at_a_terminal_arrives_once():
    def take_terminal():
        default_signals()
        os.close(os.open(os.ttyname(0), os.O_RDWR))

    keyboard, terminal = pty.openpty()
    process = subprocess.Popen(
        [*CLI, "run", "--", sys.executable, "-c", COUNTS_SIGNALS, "2"], env=environment(),
        stdin=terminal, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=take_terminal,
    )  # fmt: skip
    process.stdout.readline()
    time.sleep(0.2)
    os.write(keyboard, b"\x03")
    assert (process.communicate(timeout=30)[0], process.returncode) == (b"got 1\n", 7)
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize("name", ["TERM", "KILL", "SEGV"])
def test_death_by_a_signal_is_passed_on_after_the_report(name):
    done = cli("run", "--", "sh", "-c", f"ulimit -c 0; kill -{name} $$")
    assert done.returncode == -signal.Signals[f"SIG{name}"]
    assert "Placement was not seen" in done.stderr


def test_killing_run_kills_the_command():
    process, pid = started("sh", "-c", "echo $$; exec sleep 60")
    command = psutil.Process(int(pid))
    process.kill()
    process.communicate(timeout=30)  # the command held these pipes
    time.sleep(0.1)
    assert not command.is_running() or command.status() == psutil.STATUS_ZOMBIE


def test_an_ignored_signal_stays_ignored():
    done = cli("run", "--", "sh", "-c", "kill -HUP $$; echo alive", start=["nohup", *CLI])
    assert (done.returncode, done.stdout) == (0, "alive\n")


def test_python_starts_as_it_does_alone(tmp_path):
    write(tmp_path / "sitecustomize.py", "import builtins; builtins.ran = ran = 1")
    script = """
        import sitecustomize, sys
        print(ran, sitecustomize.__file__, sys.path, "utilcallbacks" in sys.modules)
    """
    command = [sys.executable, write(tmp_path / "work" / "script.py", script)]
    alone = cli(env=environment(tmp_path), start=command)
    nested = cli("run", "--", *CLI, "run", "--", *command, env=environment(tmp_path))
    assert nested.stdout == alone.stdout and alone.stdout.startswith("1 ")
    assert nested.stderr.count("Placement was not seen") == 1


def test_an_error_in_the_users_sitecustomize_is_still_shown(tmp_path):
    write(tmp_path / "sitecustomize.py", "import sys\nif sys.argv == ['-c']: import absent_module")
    done = cli("run", "--", sys.executable, "-c", "print(1)", env=environment(tmp_path))
    assert done.stdout == "1\n" and "absent_module" in done.stderr


def test_a_python_without_our_package_runs_unharmed(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    write(tmp_path / "keras.py", "class Model:\n    def fit(self): print('fitted')")
    script = "import keras; keras.Model().fit(); print(type(keras.__loader__).__name__)"
    command = [tmp_path / "bare" / "bin" / "python", write(tmp_path / "train.py", script)]
    done = cli("run", "--", *command, env=environment(PYTHONPATH=""), cwd=ROOT)
    assert (done.returncode, done.stdout) == (0, "fitted\nSourceFileLoader\n")
    assert f"{command[0]} could not load the monitor" in done.stderr
