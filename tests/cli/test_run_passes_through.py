"""A command under `run` behaves as it does alone."""

import os
import pty
import select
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
        [*CLI, "run", "--", *map(str, command)],
        env=environment(),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=default_signals,
    )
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
        (signal.SIGXCPU, os.kill),
        (signal.SIGWINCH, os.killpg),
    ],
)
def test_a_signal_arrives_once(number, send):
    process, _ = started(sys.executable, "-c", COUNTS_SIGNALS, int(number))
    send(process.pid, number)
    out, err = process.communicate(timeout=30)
    assert (process.returncode, out) == (7, "got 1\n") and "Traceback" not in err


ECHOES_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while (number := signal.sigwait(signal.valid_signals())) != signal.SIGTERM:
    print(int(number), flush=True)
"""


def test_every_signal_that_can_be_caught_is_passed_on():
    process, _ = started(sys.executable, "-c", ECHOES_SIGNALS)
    left_out = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGTERM}
    for number in [*sorted(set(range(1, 32)) - left_out), signal.SIGRTMIN, signal.SIGRTMAX]:
        process.send_signal(number)
        assert process.stdout.readline() == f"{int(number)}\n"
    process.terminate()
    assert (process.communicate(timeout=30)[0], process.returncode) == ("", 0)


def wait_until_stopped(process):
    deadline = time.monotonic() + 20
    while process.status() != psutil.STATUS_STOPPED:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def job():
    """`run` and its command, in a process group of their own, as a shell has them."""
    process = subprocess.Popen(
        [*CLI, "run", "--", "sh", "-c", "echo $$; read line; exit 7"],
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=os.setpgrp,
    )
    with process:
        command = psutil.Process(int(process.stdout.readline()))
        yield process, command
        process.kill()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_both_stop_and_both_go_on(job, send):
    process, command = job
    send(process.pid, signal.SIGTSTP)
    for one in (command, psutil.Process(process.pid)):
        wait_until_stopped(one)
    assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
    send(process.pid, signal.SIGCONT)
    process.communicate(b"\n", timeout=30)
    assert process.returncode == 7


def test_a_command_that_is_paused_by_its_own_pid_does_not_leave_run_stopped(job):
    process, command = job
    command.suspend()
    wait_until_stopped(command)
    time.sleep(0.2)
    command.resume()
    process.communicate(b"\n", timeout=30)
    assert process.returncode == 7


def test_the_command_inherits_what_it_would_alone():
    def unusual():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    plain = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "LANG": "C"}
    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status", "/no-such-file"]
    alone = cli(start=command, env=plain, preexec_fn=unusual)
    under = cli("run", "--", *command, env=plain, preexec_fn=unusual)
    assert (under.returncode, under.stdout) == (2, alone.stdout)
    variables = {line.partition("=")[0] for line in cli("run", "env", env=plain).stdout.split()}
    assert {name for name in variables if not name.startswith("UTILCALLBACKS_")} == set(plain)


def test_a_pipe_that_the_command_closes_is_closed():
    script = "exec >&-; read line; exit 7"
    process = subprocess.Popen(
        [*CLI, "run", "--", "sh", "-c", script],
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    with process:
        assert select.select([process.stdout], [], [], 20)[0]
        assert (process.stdout.read(), process.poll()) == (b"", None)
    assert process.returncode == 7


@pytest.mark.parametrize("on_the_path", [False, True])
def test_a_script_with_no_interpreter_line_is_run_by_the_shell(tmp_path, on_the_path):
    script = write(tmp_path / "my job", 'printf "%s|" "$0" "$@"; exit 7')
    script.chmod(0o755)
    variables = environment(PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    done = cli("run", "--", script.name if on_the_path else script, "a b", env=variables)
    assert (done.returncode, done.stdout) == (7, f"{script}|a b|")


def test_ctrl_c_at_a_terminal_arrives_once():
    def take_terminal():
        default_signals()
        os.close(os.open(os.ttyname(0), os.O_RDWR))

    keyboard, terminal = pty.openpty()
    process = subprocess.Popen(
        [*CLI, "run", "--", sys.executable, "-c", COUNTS_SIGNALS, "2"],
        env=environment(),
        stdin=terminal,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=take_terminal,
    )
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
