"""The commands that pip installs. Each becomes the program of its name, which the package holds."""

import os
import signal
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from paceline import _given_secret, _given_secret_file, _own_gpus, _secret


def become(name: str) -> NoReturn:
    program = Path(__file__).parent / "bin" / name
    # Python ignores these, and every process of a job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # So that a job can name `python` where the environment is not active.
    folders = os.get_exec_path()
    if (scripts := sysconfig.get_path("scripts")) not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])
    if _own_gpus is not None:
        os.environ["PACELINE_OWN_GPUS"] = _own_gpus
    if _given_secret:
        os.environ[_secret.VARIABLE] = _given_secret
        os.environ[_secret.FILE_VARIABLE] = _given_secret_file
    try:
        os.execv(program, [str(program), *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"error: cannot run {program}: {error.strerror}. Install Paceline again.")


def launcher() -> NoReturn:
    if sys.argv[1:2] == ["run"]:
        # As torchrun, it runs the script with the Python that it was installed into.
        os.environ.setdefault("PYTHON_EXEC", sys.executable)
    become("paceline")


def scheduler() -> NoReturn:
    become("paceline-scheduler")


def server() -> NoReturn:
    become("paceline-server")


def worker() -> NoReturn:
    become("paceline-worker")


if __name__ == "__main__":
    launcher()
