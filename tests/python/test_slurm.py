"""Jobs under a real Slurm, on two nodes. Skipped without root, slurmctld and slurmd."""

import json
import shlex
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from bench.harness.processes import MeasurementError
from conftest import PROGRAMS, ROOT, TIMEOUT
from slurm_cluster import Slurm, make_slurm

pytestmark = pytest.mark.slow

SHOWS_VARIABLES = """
    import json, os, socket
    print("RESULT", json.dumps({"node": socket.gethostname(), **os.environ}))
"""


@pytest.fixture(scope="module")
def slurm() -> Iterator[Slurm]:
    try:
        with make_slurm() as cluster:
            yield cluster
    except MeasurementError as error:
        pytest.skip(str(error))


class BatchJob:
    def __init__(
        self, slurm: Slurm, folder: Path, options: str, workers: int, script: str, python: object
    ) -> None:
        self.slurm, self.log = slurm, folder / "log"
        (folder / "train.py").write_text(textwrap.dedent(script))
        launch = [PROGRAMS / "paceline", "launch", "--launcher", "slurm", "-n", workers]
        line = shlex.join(map(str, [*launch, "--out", "run", python, "train.py"]))
        where = ["--chdir", folder, "--output", self.log]
        sent = slurm.run("sbatch", "--parsable", *where, *options.split(), "--wrap", f"exec {line}")
        assert sent.returncode == 0, sent.stderr
        self.id = sent.stdout.strip()

    @property
    def output(self) -> str:
        return self.log.read_text() if self.log.exists() else ""

    def await_output(self, text: str, count: int) -> None:
        deadline = time.monotonic() + TIMEOUT
        while self.output.count(text) < count:
            assert "error: " not in self.output and time.monotonic() < deadline, self.output
            time.sleep(0.1)

    def await_end(self) -> None:
        deadline = time.monotonic() + TIMEOUT
        while self.slurm.run("squeue", "--noheader", "--job", self.id).stdout:
            assert time.monotonic() < deadline, self.output
            time.sleep(0.2)

    def results(self) -> list[dict[str, str]]:
        """What the workers have printed, in order of rank."""
        self.await_end()
        assert "error: " not in self.output, self.output
        lines = sorted(line for line in self.output.splitlines() if "] RESULT " in line)
        return [json.loads(line.partition("RESULT ")[2]) for line in lines]


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ("--gpus=8", 8),
        ("--gpus=5", 5),
        ("--ntasks=5 --gpus-per-task=dummy:1", 5),
        ("--ntasks-per-node=4 --gpus-per-task=1", 8),
        ("--ntasks-per-node=2 --gpus-per-task=1 --cpus-per-task=2 --gpu-bind=single:1", 4),
        ("--gpus-per-node=2", 4),
        ("--gpus=6 --ntasks-per-gpu=1", 6),
        ("--ntasks=8 --ntasks-per-gpu=1", 8),
        ("--gres=gpu:dummy:3 --cpus-per-gpu=2", 6),
    ],
)
def test_each_worker_gets_a_gpu_of_its_own_and_slurms_words_for_its_rank(
    slurm: Slurm, tmp_path: Path, options: str, workers: int
) -> None:
    job = BatchJob(
        slurm, tmp_path, f"--nodes=2 {options}", workers, SHOWS_VARIABLES, sys.executable
    )
    results = job.results()
    gpus = {
        (each["node"], each["CUDA_VISIBLE_DEVICES"].split(",")[int(each["LOCAL_RANK"])])
        for each in results
    }
    assert len(gpus) == workers, job.output
    first = int(results[0]["LOCAL_WORLD_SIZE"])
    for rank, each in enumerate(results):
        node, local = (0, rank) if rank < first else (1, rank - first)
        assert each["node"] == f"node{node + 1}"
        for ours, theirs, value in [
            ("RANK", "SLURM_PROCID", rank),
            ("LOCAL_RANK", "SLURM_LOCALID", local),
            ("GROUP_RANK", "SLURM_NODEID", node),
            ("WORLD_SIZE", "SLURM_NTASKS", workers),
            ("GROUP_WORLD_SIZE", "SLURM_NNODES", 2),
        ]:
            assert each[ours] == each[theirs] == str(value)


def test_lightning_sees_its_true_rank(slurm: Slurm, tmp_path: Path) -> None:
    python = ROOT / ".peers/frameworks/bin/python"
    if not python.exists():
        pytest.skip(f"it needs Lightning in {python}")
    script = """
        import json, lightning
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        seen = []
        for plugins in (None, [SLURMEnvironment()]):
            trainer = lightning.Trainer(
                accelerator="cpu", devices=2, num_nodes=2, strategy="ddp", plugins=plugins
            )
            trainer.strategy.setup_environment()
            seen += [trainer.global_rank, trainer.local_rank, trainer.node_rank, trainer.world_size]
        print("RESULT", json.dumps(seen))
    """
    job = BatchJob(slurm, tmp_path, "-N2 --ntasks-per-node=2 --gpus-per-task=1", 4, script, python)
    assert job.results() == [[rank, rank % 2, rank // 2, 4] * 2 for rank in range(4)]


@pytest.mark.parametrize("how", ["", "--signal=USR1", "--full --signal=USR1"])
def test_a_script_saves_when_slurm_cancels_or_warns_it(
    slurm: Slurm, tmp_path: Path, how: str
) -> None:
    script = """
        import signal, time, numpy as np, paceline

        got = []
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: got.append(1))
        kv = paceline.kvstore.create("dist_sync")
        weights = np.full(4, 7, np.float32)
        kv.init("w", weights)
        print("ready")
        while not got:
            time.sleep(0.01)
        time.sleep(4)  # longer than the processes of a job that has failed are left
        weights[:] = 0
        kv.pull("w", weights)
        open(f"saved{kv.rank}", "w").write(str(weights.sum()))
    """
    job = BatchJob(slurm, tmp_path, "--nodes=2", 2, script, sys.executable)
    job.await_output("ready", 2)
    slurm.run("scancel", *how.split(), job.id)
    job.await_end()
    assert [file.read_text() for file in tmp_path.glob("saved?")] == ["28.0"] * 2, job.output
    assert "interrupted by SIG" in json.loads((tmp_path / "run/summary.json").read_text())["error"]
