"""A job on this host whose workers run a module of this package, and their messages."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import paceline

_FOLDER = "PACELINE_SCENARIO_FOLDER"
_ERROR = "error"  # the subject of a worker's last message, if it fails
_POLL_SECONDS = 0.02
_LOGGED_CHARACTERS = 6000

START_SECONDS = 90  # for the workers to import PyTorch, open the GPU and join
END_SECONDS = 20


def time_limit(seconds: float, device: str) -> float:
    """Limits are stated for a GPU's host. A run on a CPU may share two cores with other tests."""
    return seconds if device == "cuda" else 6 * seconds


def send(subject: str, **fields: object) -> None:
    """From a worker, to `Job.receive`."""
    with (Path(os.environ[_FOLDER]) / f"worker{os.environ['RANK']}.jsonl").open("a") as file:
        file.write(json.dumps({"subject": subject, **fields}) + "\n")


@contextlib.contextmanager
def sending_errors(where: str) -> Iterator[None]:
    """In a worker. When all fail at once, the job's summary may have only an exit status."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, paceline.JobStopped):
            send(_ERROR, text=f"{where}: {type(error).__name__}: {error}")
        raise


class JobError(Exception):
    """The job has failed or hangs. The text says why, in one line."""


class Job:
    def __init__(self, launcher: "subprocess.Popen[bytes]", folder: Path, workers: int) -> None:
        self.launcher = launcher
        self._folder = folder
        self._workers = workers

    def receive(self, subject: str, seconds: float) -> list[dict[str, Any]]:
        """Waits for every worker's message on a subject, and returns them by rank."""
        deadline = time.monotonic() + seconds
        while True:
            ended = self.launcher.poll() is not None
            found = [self._messages(rank).get(subject) for rank in range(self._workers)]
            if all(found):
                return [message for message in found if message]
            if ended:
                raise JobError(self._summary_of_end())
            if time.monotonic() > deadline:
                raise JobError(f"no result within {seconds:.0f} s")
            time.sleep(_POLL_SECONDS)

    def wait(self, seconds: float) -> int:
        """Returns the launcher's status."""
        try:
            return self.launcher.wait(seconds)
        except subprocess.TimeoutExpired:
            raise JobError(f"the job did not end within {seconds:.0f} s") from None

    def require_success(self, seconds: float) -> None:
        if self.wait(seconds) != 0:
            raise JobError(self._summary_of_end())

    def summary(self) -> Any:
        return json.loads((self._folder / "run/summary.json").read_text())

    def cause(self) -> str:
        """Of the failure of a job that has ended, with any traceback."""
        with contextlib.suppress(OSError, ValueError):
            if cause := self.summary().get("error"):
                return str(cause)
        return self.log().strip().rpartition("\n")[2]

    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def _summary_of_end(self) -> str:
        for rank in range(self._workers):
            if message := self._messages(rank).get(_ERROR):
                return f"worker {rank} failed {' '.join(message['text'].split())}"
        first_line = self.cause().partition("\n")[0]
        return f"the job ended with status {self.launcher.returncode}: {first_line}"

    def _messages(self, rank: int) -> dict[str, dict[str, Any]]:
        path = self._folder / f"worker{rank}.jsonl"
        *whole_lines, _ = (path.read_text() if path.exists() else "").split("\n")
        return {message["subject"]: message for message in map(json.loads, whole_lines)}


@contextlib.contextmanager
def launch(module: str, arguments: Sequence[str], workers: int = 2) -> Iterator[Job]:
    """Nothing of the job outlives the block. After an exception its log goes to standard error."""
    with tempfile.TemporaryDirectory(prefix="paceline-scenarios-") as name:
        folder = Path(name)
        command = ["paceline", "launch", "-n", str(workers), "-s", "2", "--out", f"{folder}/run"]
        command += [sys.executable, "-m", f"{__package__}.{module}", *arguments]
        print(f"$ {shlex.join(command)}", file=sys.stderr, flush=True)
        kit = str(Path(__file__).absolute().parents[2])  # a folder or a zip file
        variables = {
            _FOLDER: name,
            "PYTHONPATH": os.pathsep.join(filter(None, [kit, os.environ.get("PYTHONPATH")])),
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool takes longer to start than it saves
        }
        with (folder / "log").open("wb") as log:
            try:
                launcher = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**os.environ, **variables},
                )
            except OSError as error:
                raise JobError(f"cannot run `paceline`: {error}. Put it on PATH.") from None
        job = Job(launcher, folder, workers)
        try:
            yield job
        except JobError:
            print(job.log()[-_LOGGED_CHARACTERS:], file=sys.stderr, flush=True)
            raise
        finally:
            _stop(launcher)


def _stop(launcher: "subprocess.Popen[bytes]") -> None:
    launcher.terminate()
    try:
        launcher.wait(END_SECONDS)
    except subprocess.TimeoutExpired:
        launcher.kill()  # its members end with it
        launcher.wait()
