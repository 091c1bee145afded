"""This checkout and its build, and CMake as a user would run it on them."""

import json
import os
import re
import subprocess
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("PACELINE_TEST_BUILD", SOURCES / "build"))


def cached(name):
    (value,) = re.findall(rf"^{name}:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)
    return value


CMAKE = cached("CMAKE_COMMAND")
COMPILER = cached("CMAKE_CXX_COMPILER")


def run(*command, status=0, cwd=None, **variables):
    """Returns the standard output and error together."""
    finished = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in variables.items()}},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=500,
    )
    assert finished.returncode == status, finished.stdout
    return finished.stdout


def configure(source, build, *options, **settings):
    tools = [f"-D{name}={cached(name)}" for name in ("CMAKE_CXX_COMPILER", "CMAKE_MAKE_PROGRAM")]
    return run(CMAKE, "-GNinja", "-S", source, "-B", build, *tools, *options, **settings)


def write_script(path, body=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


def summary_of(directory):
    """Of a job that ended well, and left its report."""
    summary = json.loads((directory / "summary.json").read_text())
    assert summary["status"] == "ok"
    assert (directory / "report.html").exists()
    return summary
