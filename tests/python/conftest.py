"""Runs scripts as the workers of real jobs, on this host. PYTHONPATH leads to the built package."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

import paceline

PROGRAMS = (Path(paceline.__file__).parent / "bin").resolve()
TIMEOUT = 240  # seconds, for a loaded machine
ROOT = Path(__file__).absolute().parents[2]

sys.path.append(str(ROOT))  # for bench and gpu_kit


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="where the PyTorch tests put their models; all workers share one GPU",
    )


@pytest.fixture
def device(request: pytest.FixtureRequest) -> str:
    return request.config.getoption("--device")


@dataclass
class Job:
    """A launcher, running or finished."""

    process: "subprocess.Popen[bytes]"
    run: Path  # the run directory
    log: Path

    @staticmethod
    def start(
        command: Sequence[object], run: Path, log: Path, cwd: Path, env: Mapping[str, str]
    ) -> "Job":
        with log.open("wb") as output:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=cwd,
                env=env,
            )
        return Job(process, run, log)

    @property
    def output(self) -> str:
        """The launcher's standard output and error so far."""
        return self.log.read_text(errors="replace")

    @property
    def status(self) -> int:
        """Waits for the end."""
        try:
            return self.process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job hangs:\n{self.output}") from None

    @property
    def summary(self) -> Any:
        return json.loads((self.run / "summary.json").read_text())


class Launcher:
    """`script` is a file, or the text of one. Workers run in `folder`, and can import from here."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.jobs: list[Job] = []

    def start(
        self,
        script: Path | str,
        *arguments: object,
        workers: int = 2,
        flags: Sequence[object] = (),
        env: Mapping[str, str] | None = None,
        prefix: Sequence[object] = (),  # a command that runs the launcher
        python: Sequence[object] = (sys.executable,),
    ) -> Job:
        name = f"job{len(self.jobs)}"
        if isinstance(script, str):
            text, script = textwrap.dedent(script), self.folder / f"{name}.py"
            script.write_text(text)
        run, log = self.folder / name, self.folder / f"{name}.log"
        command = [*prefix, PROGRAMS / "paceline", "launch", "-n", workers, "--out", run, *flags]
        command += [*python, script, *arguments]
        paths = [Path(paceline.__file__).absolute().parent.parent, Path(__file__).parent, ROOT]
        path = os.pathsep.join([*map(str, paths), os.environ.get("PYTHONPATH", "")])
        variables = {**os.environ, "PYTHONPATH": path, **(env or {})}
        self.jobs.append(Job.start(command, run, log, self.folder, variables))
        return self.jobs[-1]

    def __call__(
        self, script: Path | str, *arguments: object, check: bool = True, **options: Any
    ) -> Job:
        """Waits for the job, which with `check` must succeed. `options` are those of `start`."""
        job = self.start(script, *arguments, **options)
        assert job.status == 0 or not check, job.output
        return job


@pytest.fixture
def launch(tmp_path: Path) -> Iterator[Launcher]:
    launcher = Launcher(tmp_path)
    yield launcher
    for job in launcher.jobs:
        # A launcher that dies takes its members with it.
        job.process.send_signal(signal.SIGKILL)
        job.process.wait()
