"""A command under `run` behaves as it does alone."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import venv

import psutil
import pytest

from tests.integration.cli.commands import CLI, ROOT, cli, environment, write
from tests.integration.kit import wait_until

# Prints each signal that it gets. SIGRTMAX comes after any other that is pending.
ECHO_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while True:
    print(int(signal.sigwait(signal.valid_signals())), flush=True)
"""


def default_signals():
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def echoing_signals(preexec_fn=default_signals, **options):
    """Start `ECHO_SIGNALS` under `run`, in a session of their own, and wait until both listen."""
    process = subprocess.Popen(
        [*CLI, "run", "--", sys.executable, "-c", ECHO_SIGNALS],
        env=environment(),
        text=True,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=preexec_fn,
        **options,
    )
    with process:
        try:
            assert process.stdout.readline() == "ready\n"
            children = psutil.Process(process.pid).children
            wait_until(lambda: any("-S" in child.cmdline() for child in children()))  # its helper
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def echo():
    with echoing_signals() as process:
        yield process


def assert_arrives_once(process, number):
    """`run` relays signals in order, so a second copy would come before the last signal."""
    assert process.stdout.readline() == f"{int(number)}\n"
    process.send_signal(signal.SIGRTMAX)
    assert process.stdout.readline() == f"{int(signal.SIGRTMAX)}\n"


def test_input_output_arguments_and_exit_code():
    script = 'cat; printf "%s|" "$@"; echo warned >&2; exit 42'
    arguments = ["--help", "--", "a b", "", "--output-dir"]
    done = cli("run", "--", "sh", "-c", script, "sh", *arguments, input=b"\xff\0in ", text=False)
    assert (done.returncode, done.stdout) == (42, b"\xff\0in --help|--|a b||--output-dir|")
    assert done.stderr.startswith(b"warned\n") and b"Placement was not seen" in done.stderr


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
def test_a_signal_arrives_once(echo, number, send):
    send(echo.pid, number)
    assert_arrives_once(echo, number)


def test_every_signal_that_can_be_caught_is_passed_on(echo):
    left_out = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
    for number in [*sorted(set(range(1, 32)) - left_out), signal.SIGRTMIN, signal.SIGRTMAX]:
        echo.send_signal(number)
        assert echo.stdout.readline() == f"{int(number)}\n"


def test_ctrl_c_at_a_terminal_arrives_once():
    def take_terminal():
        default_signals()
        os.close(os.open(os.ttyname(0), os.O_RDWR))

    keyboard, terminal = pty.openpty()
    with echoing_signals(preexec_fn=take_terminal, stdin=terminal) as process:
        os.write(keyboard, b"\x03")
        assert_arrives_once(process, signal.SIGINT)
    os.close(keyboard)
    os.close(terminal)


def test_a_command_that_handles_ctrl_c_gives_its_own_exit_code():
    script = "trap 'exit 7' INT; kill -INT 0; exit 1"
    done = cli("run", "--", "sh", "-c", script, start_new_session=True, preexec_fn=default_signals)
    assert done.returncode == 7
    assert "Traceback" not in done.stderr


def wait_until_stopped(process):
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)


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
    run = psutil.Process(process.pid)
    wait_until(lambda: run.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_STOPPED))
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
        assert (process.stdout.read(), process.poll()) == (b"", None)
    assert process.returncode == 7


@pytest.mark.parametrize("on_the_path", [False, True])
def test_a_script_with_no_interpreter_line_is_run_by_the_shell(tmp_path, on_the_path):
    script = write(tmp_path / "my job", 'printf "%s|" "$0" "$@"; exit 7')
    script.chmod(0o755)
    variables = environment(PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    done = cli("run", "--", script.name if on_the_path else script, "a b", env=variables)
    assert (done.returncode, done.stdout) == (7, f"{script}|a b|")


@pytest.mark.parametrize("name", ["TERM", "KILL", "SEGV"])
def test_death_by_a_signal_is_passed_on_after_the_report(name):
    done = cli("run", "--", "sh", "-c", f"ulimit -c 0; kill -{name} $$")
    assert done.returncode == -signal.Signals[f"SIG{name}"]
    assert "Placement was not seen" in done.stderr


def test_killing_run_kills_the_command(job):
    process, command = job
    process.kill()
    assert process.stdout.read() == b""  # it ends once the command has let go of the pipe
    wait_until(lambda: has_ended(command))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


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
    assert f"{command[0]} could not load the monitor" in " ".join(done.stderr.split())
