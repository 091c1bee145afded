"""The wheel's layout, made from this build. `./run check-packages` tries the real wheel."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from project import BUILD, CMAKE, SOURCES, run, summary_of, write_script

PROJECT = (SOURCES / "pyproject.toml").read_text()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that holds the package as pyproject.toml has it installed."""
    package = tmp_path_factory.mktemp("site packages") / "paceline"
    shutil.copytree(SOURCES / "python/paceline", package, ignore=shutil.ignore_patterns("*.pyc*"))
    (components,) = re.findall(r"^install\.components = (.*)", PROJECT, re.M)
    for component in json.loads(components):
        run(CMAKE, "--install", BUILD, "--prefix", package, "--component", component)
    return package.parent


def python(site, *arguments):
    return run(sys.executable, *arguments, cwd=site, PYTHONPATH=site, PATH="/usr/bin:/bin")


def test_each_command_becomes_its_program(site):
    commands = re.findall(r'^(paceline\S*) = "(\S+):(\w+)"', PROJECT, re.M)
    assert len(commands) == 4
    for name, module, function in commands:
        call = f"from {module} import {function}; {function}()"
        assert python(site, "-c", call, "--help") == run(BUILD / "bin" / name, "--help")


def test_a_job_trains_over_ssh_with_nothing_of_ours_on_the_path(site, tmp_path):
    # Like sshd, it gives the command to a shell, elsewhere and without the caller's variables.
    ssh = write_script(tmp_path / "ssh", 'cd /\nexec env -i PATH=/usr/bin:/bin sh -c "${*: -1}"')
    (tmp_path / "hosts").write_text("127.0.0.2\n127.0.0.3\n")
    python(
        site,
        *("-m", "paceline", "launch", "-n", 2, "--out", tmp_path / "run"),
        *("-H", tmp_path / "hosts", "--ssh-command", ssh),
        *(sys.executable, SOURCES / "tests/package/train.py"),
    )
    assert summary_of(tmp_path / "run")["workers"] == 2


def test_workers_find_the_hook_for_scripts_in_the_package(site, tmp_path):
    launch = ("-m", "paceline", "launch", "-n", 1, "--out", tmp_path / "run")
    output = python(site, *launch, "sh", "-c", 'ls "${PYTHONPATH%%:*}"/*.py')
    assert f"{site}/paceline/lib/paceline/attach/sitecustomize.py" in output


def test_programs_inherit_no_ignored_signal_and_can_find_this_python(site):
    write_script(site / "paceline/bin/probe", 'grep SigIgn /proc/self/status\necho "$PATH"')
    output = python(site, "-c", "from paceline.__main__ import become; become('probe')")
    mask, path = output.splitlines()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        assert not int(mask.split()[1], 16) >> (number - 1) & 1
    assert str(Path(sys.executable).parent) in path.split(os.pathsep)
