"""paceline.torch's tables in real jobs, which are stopped, and lose servers and workers."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import table_twins as twins
import torch
from safetensors.torch import load_file

import paceline
from conftest import TIMEOUT, Job, Launcher

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
PYTHON = sys.executable, HERE.parent / "recovery/quick_start.py"


def start(launch: Launcher, *flags: object, workers=2, **options) -> Job:
    script, env = HERE / "tracked_tables.py", {"PYTHONPATH": search_path()}
    return launch.start(
        script, json.dumps(options), workers=workers, flags=flags, python=PYTHON, env=env
    )


def search_path() -> str:
    return os.pathsep.join([str(HERE), str(Path(paceline.__file__).absolute().parents[1])])


def model_file(job: Job) -> bytes:
    assert job.status == 0, job.output
    return (job.run / "model.safetensors").read_bytes()


def await_output(job: Job, text: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while text not in job.output:
        assert job.process.poll() is None and time.monotonic() < deadline, job.output
        time.sleep(0.02)


def kill_a_server(process: int) -> bool:
    """Among the descendants of that process."""
    lists = Path(f"/proc/{process}/task").glob("*/children")
    for child in map(int, " ".join(each.read_text() for each in lists).split()):
        if "paceline-server" in Path(f"/proc/{child}/cmdline").read_text().split("\0")[0]:
            os.kill(child, signal.SIGKILL)
            return True
        if kill_a_server(child):
            return True
    return False


def test_workers_match_pytorch_with_the_same_bytes_whatever_befalls_the_servers(launch) -> None:
    whole = start(launch, "-s", 1)
    expected = model_file(whole)
    twins.assert_close(load_file(whole.run / "model.safetensors"), twins.train_in_pytorch())
    twins.assert_close(torch.load(launch.folder / "final-1.pt"), twins.train_in_pytorch())
    assert (whole.summary["steps"], whole.summary["samples"]) == (100, 4 * twins.SAMPLES)
    assert "warning" not in whole.output

    stopped = start(launch, "-s", 5, "--checkpoint-steps", 10, events=[[1, 37, "SIGUSR1"]])
    assert stopped.status == 128 + signal.SIGUSR1, stopped.output
    flags = "-s", 2, "--replicas", 1, "--resume", stopped.run
    resumed = start(launch, *flags, events=[[0, 70, "killed"]])
    await_output(resumed, "awaiting killed")
    assert kill_a_server(resumed.process.pid)
    (launch.folder / "killed").touch()
    assert model_file(resumed) == expected
    assert (resumed.summary["failovers"], resumed.summary["restarts"]) == (1, 0)


def test_gradients_that_await_a_step_and_drawn_rows_outlive_a_restart(launch) -> None:
    """Steps of two batches span the ends of epochs. The servers update the dense weights too."""
    options = {"accumulation": 2, "drawn": True, "update": "servers", "workers": 1}
    expected = model_file(start(launch, "-s", 5, **options))
    flags = "-s", 2, "--max-restarts", 1
    restarted = start(launch, *flags, events=[[0, 25, "SIGKILL"]], **options)
    assert model_file(restarted) == expected and restarted.summary["restarts"] == 1
    other = start(launch, "--resume", restarted.run, **{**options, "drawn": False})
    assert other.status != 0 and "'bags.sgd'" in other.output, other.output


@pytest.mark.parametrize("store", [None, "dist_async"])
def test_a_worker_is_lost_and_a_joiner_trains_on_with_the_tables(launch, store) -> None:
    job = start(launch, "-s", 1, "--min-workers", 1, events=[[None, 5, "SIGKILL"]], store=store)
    model_file(job)
    assert (launch.folder / "entered").exists() and job.summary["restarts"] == 0, job.output
    saved = twins.as_plain(load_file(job.run / "model.safetensors"))
    for place in range(0 if store else 2):
        final = twins.as_plain(torch.load(launch.folder / f"final-{place}.pt"))
        torch.testing.assert_close(final, saved, rtol=0, atol=0)

    def loss(state: dict) -> float:
        (model := twins.Model(plain=True)).load_state_dict(state)
        return sum(model(batch).item() for batch in twins.batches())

    untrained_tables = {**twins.Model(plain=True).state_dict(), "head.bias": saved["head.bias"]}
    assert loss(saved) < 1.2 * loss(twins.train_in_pytorch()) < loss(untrained_tables)


def test_an_unchanged_ddp_script_steps_its_tables(launch) -> None:
    """The job goes on with three DistributedOptimizers, each of which takes two steps."""
    job = launch(HERE / "ddp_tables.py", "uneven", python=PYTHON, env={"PYTHONPATH": search_path()})
    expected = twins.train_in_pytorch(twins.STEPS * twins.BATCH)
    twins.assert_close(torch.load(launch.folder / "final-1.pt"), expected)
    assert job.summary["steps"] == 106 and job.summary["observed"] is None
    assert "warning:" not in job.output
    assert "while another waits for it in torch.distributed" in job.output


def test_under_torchrun_the_tables_start_a_job_of_their_own(tmp_path) -> None:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    env = {**os.environ, "PYTHONPATH": search_path(), "PACELINE_OUT": str(tmp_path / "run")}
    command += ["--local-addr=127.0.0.1", PYTHON[1], HERE / "ddp_tables.py"]
    subprocess.run(command, cwd=tmp_path, env=env, timeout=TIMEOUT, check=True)
    saved = load_file(tmp_path / "run/model.safetensors")
    assert saved.pop("model1.weight").shape == (2, 2) and len(saved.pop("model1.ids")) == 2
    twins.assert_close(saved, twins.train_in_pytorch(twins.STEPS * twins.BATCH))
    assert json.loads((tmp_path / "run/summary.json").read_text())["steps"] == 100


def test_a_plain_script_saves_all_its_tables_and_hears_that_the_rest_is_not_shared(launch) -> None:
    script = """
        import gc, torch
        from paceline.torch import Embedding

        model = torch.nn.Sequential(Embedding(3, 2), torch.nn.Linear(2, 1))
        gc.freeze()
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.arange(3)).sum().backward()
        optimizer.step()
        model.late, model.vast = Embedding.from_pretrained(torch.eye(2)), Embedding(10**13, 64)
    """
    job = launch(script, flags=("-s", 1), python=PYTHON)
    saved = load_file(job.run / "model.safetensors")
    assert saved.keys() == {"0.weight", "1.weight", "1.bias", "late.weight"}
    assert torch.equal(saved["late.weight"], torch.eye(2))
    assert "model.safetensors lacks 'vast.weight'" in job.output
    assert job.output.count("each trains its own copy of the other weights") == 1
