"""A job's secret reaches its workers, and none of their wrappers, children or logs."""

import os
import sys
from importlib.util import find_spec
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


def test_the_launchers_secret_comes_before_one_that_a_wrapper_sets(launch: Launcher) -> None:
    job = launch(SCRIPT, python=["env", f"PACELINE_SECRET={SECRET}", sys.executable])
    assert job.output.count("joined 2") == 2


def test_a_worker_that_cannot_reach_the_launchers_secret_needs_a_file(launch: Launcher) -> None:
    (file := launch.folder / "secret").write_text(SECRET)
    flags, cut_off = ["--secret-file", file], ["env", "PACELINE_SECRET_SOCKET=paceline-nowhere"]
    launch(SCRIPT, flags=flags, python=[*cut_off, f"PACELINE_SECRET_FILE={file}", sys.executable])
    job = launch(SCRIPT, flags=flags, python=[*cut_off, sys.executable], check=False)
    assert "have its wrapper set PACELINE_SECRET_FILE" in job.output


@pytest.mark.slow
@pytest.mark.skipif(find_spec("torch") is None, reason="needs PyTorch")
def test_ranks_start_their_own_job_after_setting_a_secret_late(tmp_path: Path) -> None:
    script = f"""if True:
        import os, paceline
        os.environ["PACELINE_SECRET"] = "{SECRET}"
        paceline.kvstore.create()
    """
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    jobs = [
        Job.start(
            [sys.executable, "-c", script],
            tmp_path,
            tmp_path / f"{rank}.log",
            tmp_path,
            {**env, "RANK": rank, "WORLD_SIZE": "2"},
        )
        for rank in "01"
    ]
    assert [job.status for job in jobs] == [0, 0], jobs[0].output


def test_a_secret_in_the_environment_serves_a_script_and_the_workers_that_it_starts(
    tmp_path: Path,
) -> None:
    env = {
        **os.environ,
        "PACELINE_SECRET": SECRET + "\n",
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
    }
    parent = "import paceline, subprocess, sys; subprocess.check_call(sys.argv[1:])"
    replaced = "import paceline, os, sys; os.execv(sys.argv[1], sys.argv[1:])"
    commands = [
        [PROGRAMS / "paceline-scheduler", "-n", 3, "-s", 1, "--timeout", 100],
        [PROGRAMS / "paceline-server"],
        [sys.executable, "-c", SCRIPT],
        [sys.executable, "-c", parent, sys.executable, "-c", SCRIPT],
        [sys.executable, "-c", replaced, sys.executable, "-c", SCRIPT],
    ]
    jobs = [
        Job.start(command, tmp_path, tmp_path / f"{number}.log", tmp_path, env)
        for number, command in enumerate(commands)
    ]
    assert [job.status for job in jobs] == [0] * 5, jobs[-1].output
    assert all(job.output.count("DMLC_PS_ROOT_URI=") == 3 for job in jobs[2:])
    assert SECRET.encode() not in everything_written(tmp_path)
