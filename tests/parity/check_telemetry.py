#!/usr/bin/env python3
"""Gives a real job's metrics to promtool, and its scalars to TensorBoard, also over a resume.

Everything listens on loopback, and ends with this script.
"""

import argparse
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
FASHION_MNIST = Path(os.environ.get("PACELINE_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
TIMEOUT_SECONDS = 90
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Runs a command under a host name that needs every escape, and is not UTF-8.
RENAME = (
    "import os, socket, sys; socket.sethostname(b'a\"b\\\\c\\nd\\xff');"
    "os.execv(sys.argv[1], sys.argv[1:])"
)

T = TypeVar("T")
Words = Sequence[str | int | Path]


def wait_for(what: str, look: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (found := look()):
        if time.monotonic() > deadline:
            sys.exit(f"error: gave up waiting for {what}")
        time.sleep(0.2)
    return found


def fetch(url: str) -> bytes:
    with OPENER.open(url, timeout=TIMEOUT_SECONDS) as answer:
        return bytes(answer.read())


@contextmanager
def started(words: Words, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            [str(word) for word in words], stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    except BaseException:
        print(f"{log.name} ends:\n{log.read_text(errors='replace')[-1500:]}", file=sys.stderr)
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def announced_url(log: Path) -> str:
    pattern = re.compile(r"http://127\.0\.0\.1:\d+/\w*")
    return wait_for("an address", lambda: pattern.search(log.read_text(errors="replace")))[0]


def training() -> Words:
    images = FASHION_MNIST / "t10k-images-idx3-ubyte.gz"
    return [
        *("--network", "mlp", "--batch-size", 100, "--disp-batches", 10, "--compute-threads", 1),
        *("--data-train", images, "--data-val", images, "--num-epochs", 1000),
    ]


def check_prometheus(programs: Path, promtool: Path, folder: Path) -> None:
    rename: Words = ["unshare", "--map-root-user", "--uts", sys.executable, "-c", RENAME]
    if subprocess.run([*map(str, rename), "/bin/true"], capture_output=True).returncode != 0:
        print("SKIPPED: a host name that needs escapes, because unshare is not allowed here")
        rename = []
    worker = programs / "paceline-worker"
    launch: Words = [programs / "paceline", "launch", "-n", 2, "--metrics-port", 0]
    jobs: dict[str, Words] = {
        "2 workers": [*launch, "--out", folder / "job", worker, *training()],
        "1 alone": [*rename, worker, *training(), "--out", folder / "alone", "--metrics-port", 0],
    }
    for name, words in jobs.items():
        with started(words, folder / "job.log") as job:
            page = full_page(announced_url(folder / "job.log"))
            job.terminate()
            job.wait(TIMEOUT_SECONDS)
        command = [str(promtool), "check", "metrics"]
        if subprocess.run(command, input=page).returncode != 0:
            sys.exit(f"error: promtool refuses the metrics of {name}:\n{page.decode()}")
        if subprocess.run(command, input=page + b"a{b\n", capture_output=True).returncode == 0:
            sys.exit("error: promtool accepts a broken page, so its word means nothing")
        if rename and name == "1 alone" and rb'host="a\"b\\c\nd' not in page:
            sys.exit(f"error: the host's name is missing:\n{page.decode()}")
        print(f"{name}: promtool accepts {page.count(b'# TYPE')} metrics")


def full_page(url: str) -> bytes:
    def look() -> bytes | None:
        page = fetch(url)
        wanted = (b"paceline_bottleneck", b"paceline_worker_seconds", b"paceline_validation")
        return page if all(name in page for name in wanted) else None

    return wait_for("a verdict among the metrics", look)


def logged(run: Path, event: str, field: str) -> list[tuple[int, float]]:
    path = run / "metrics.jsonl"
    text = path.read_text() if path.exists() else ""
    lines = [json.loads(line) for line in text.split("\n")[:-1]]
    return [(x["step"], x[field]) for x in lines if x["event"] == event and x[field] is not None]


def shows(url: str, run: Path) -> bool:
    """Whether a TensorBoard has exactly the points of metrics.jsonl."""
    for tag, event, field in (
        ("train/loss", "train", "loss"),
        ("train/learning_rate", "train", "lr"),
        ("job/samples_per_sec", "train", "samples_per_sec"),
        ("validation/accuracy", "validation", "accuracy"),
    ):
        query = urllib.parse.urlencode({"run": f"{run.name}/tensorboard", "tag": tag})
        try:
            points: Any = json.loads(fetch(f"{url}data/plugin/scalars/scalars?{query}"))
        except OSError:
            return False
        expected = logged(run, event, field)
        if not expected or [step for _, step, _ in points] != [step for step, _ in expected]:
            return False
        if not all(
            math.isclose(point[2], value, rel_tol=1e-6)
            for point, (_, value) in zip(points, expected, strict=True)
        ):
            return False
    return True


def check_tensorboard(programs: Path, tensorboard: Path, folder: Path) -> None:
    run = folder / "runs/resumed"
    run.parent.mkdir()
    worker: Words = [programs / "paceline-worker", *training(), "--out", run, "--resume", "auto"]

    with ExitStack() as stack:

        def open_boards(name: str) -> dict[str, str]:
            urls = {}
            for reader, fast in (("Python", "false"), ("Rust", "true")):
                log = folder / f"{name}-{reader}.log"
                flags: Words = [
                    *("--logdir", run.parent, "--host", "127.0.0.1", "--port", 0),
                    *("--load_fast", fast, "--reload_interval", 1),
                    *("--samples_per_plugin", "scalars=1000000"),
                ]
                stack.enter_context(started([tensorboard, *flags], log))
                urls[f"{name} TensorBoard with its {reader} reader"] = announced_url(log)
            return urls

        def compare(urls: dict[str, str], when: str) -> None:
            for name, url in urls.items():
                wait_for(f"{name} {when}", partial(shows, url, run))
                print(f"{when}: {name} has the {len(logged(run, 'train', 'loss'))} logged points")

        def train() -> None:
            with started([*worker, "--max-steps", 320], folder / "worker.log") as job:
                if job.wait(TIMEOUT_SECONDS) != 0:
                    sys.exit("error: the training failed")

        train()
        boards = open_boards("an open")
        compare(boards, "after a run")
        before = logged(run, "train", "samples_per_sec")
        # As if it had been killed after its oldest checkpoint, so that the resume takes steps back.
        for later in sorted((run / "checkpoints").iterdir())[1:]:
            shutil.rmtree(later)
        (run / "summary.json").unlink()
        train()
        if not (taken_back := set(before) - set(logged(run, "train", "samples_per_sec"))):
            sys.exit("error: the resume took no step back, which leaves that untested")
        compare(boards | open_boards("a new"), f"after a resume that took {len(taken_back)} back")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--promtool", type=Path, default=ROOT / ".peers/promtool/bin/promtool")
    parser.add_argument(
        "--tensorboard", type=Path, default=ROOT / ".peers/tensorboard/bin/tensorboard"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        check_prometheus(arguments.build / "bin", arguments.promtool, Path(folder))
        check_tensorboard(arguments.build / "bin", arguments.tensorboard, Path(folder))


if __name__ == "__main__":
    main()
