"""A job's secret reaches its workers, and none of their wrappers, children or logs."""

import os
import sys
from pathlib import Path

import pytest

from conftest import PROGRAMS, Job, Launcher
from nodes import free_port

SECRET = "0123456789abcdefFEDCBA9876543210"
SCRIPT = """
import os, subprocess, sys
import paceline

os.system("env")
kv = paceline.kvstore.create()
subprocess.run(["env"])
subprocess.run(["env"], env=os.environ)
print("joined", kv.num_workers)
"""


def everything_written(folder: Path) -> bytes:
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("walls", ["", "unshare --user --pid --fork"])
def test_a_wrapper_and_the_children_of_a_launched_worker_see_no_secret(
    launch: Launcher, walls: str
) -> None:
    if walls and os.system(f"{walls} true") != 0:
        pytest.skip("needs user namespaces")
    wrapper = ["sh", "-c", f'env; {walls} "$@"; echo after', "wrapper", sys.executable]
    job = launch(SCRIPT, python=wrapper, env={"PACELINE_SECRET": SECRET})
    assert job.output.count("joined 2") == 2 and job.output.count("DMLC_ROLE=worker") == 8
    assert SECRET.encode() not in everything_written(launch.folder)


def test_a_secret_in_the_environment_serves_a_script_and_the_workers_that_it_starts(
    tmp_path: Path,
) -> None:
    env = {
        **os.environ,
        "PACELINE_SECRET": SECRET + "\n",
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
    }
    parent = (
        "import paceline, subprocess, sys; subprocess.check_call([sys.executable, *sys.argv[1:]])"
    )
    commands = [
        [PROGRAMS / "paceline-scheduler", "-n", 2, "-s", 1, "--timeout", 100],
        [PROGRAMS / "paceline-server"],
        [sys.executable, "-c", SCRIPT],
        [sys.executable, "-c", parent, "-c", SCRIPT],
    ]
    jobs = [
        Job.start(command, tmp_path, tmp_path / f"{number}.log", tmp_path, env)
        for number, command in enumerate(commands)
    ]
    assert [job.status for job in jobs] == [0] * 4, jobs[-1].output
    assert all(job.output.count("DMLC_PS_ROOT_URI=") == 3 for job in jobs[2:])
    assert SECRET.encode() not in everything_written(tmp_path)
