"""Speed of the input pipeline beside other loaders, and the cost of opening a large data set."""

import os
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.harness.jobs import read_events, read_summary
from bench.harness.photographs import link_photographs
from bench.harness.processes import (
    BENCH,
    Command,
    MeasurementError,
    on_cores,
    peer_python,
    peer_runs,
    run_together,
)
from bench.results.rows import Row, Target

BATCH = 50
WARM_UP_BATCHES = 3
# About how many images a side loads in one run, so that each takes a few seconds.
PEER_IMAGES = 1500
OUR_IMAGES = 3000
CACHED_EPOCHS = 3
IMAGENET_RECORDS = 1_300_000

PEER_TARGETS = {"torchvision": Target(2.5), "DALI": Target(1.6), "MXNet": None}
PEER_FOLDERS = {"torchvision": "torch", "DALI": "dali", "MXNet": "mxnet"}
FROM_CACHE = Target(8)
TWO_CORES = Target(1.85)
MANY_THREADS = Target(0.95)
# Of the cost of a record at 1.3 million, over that at ten times as many.
LINEAR = Target(1)


class Loading:
    """The same images, as class folders for torchvision and DALI and as RecordIO for MXNet."""

    def __init__(self, programs: Path, images: Path, scratch: Path) -> None:
        self._programs = programs
        self._scratch = scratch
        self._folders = scratch / "images"
        self._records = scratch / "images.rec"
        link_photographs(images, PEER_IMAGES, self._folders)
        run_together([Command([programs / "paceline-pack", self._folders, self._records])])

    def _test_io(self, cores: int, epochs: int, flags: str, data: Path) -> Path:
        out = self._scratch / "run"
        words = on_cores(cores, self._programs / "paceline-worker", "--data-train", data)
        words += f"--test-io 1 --batch-size {BATCH} --num-epochs {epochs} {flags}".split()
        environment = {"PACELINE_CACHE_DIR": str(self._scratch / "indexes")}
        run_together([Command([*words, "--out", out, "--overwrite"], environment)])
        return out

    def paceline(self, cores: int, flags: str = "", packed: bool = False) -> float:
        epochs = cores * OUR_IMAGES // PEER_IMAGES
        out = self._test_io(cores, epochs, flags, self._records if packed else self._folders)
        return float(read_summary(out)["samples_per_sec"])

    def from_cache(self) -> float:
        """The rate after the epoch that fills the cache."""
        out = self._test_io(1, 1 + CACHED_EPOCHS, "--cache-gb 1", self._folders)
        epochs = read_events(out, "epoch")
        seconds = epochs[-1]["seconds"] - epochs[0]["seconds"]
        return float(sum(epoch["samples"] for epoch in epochs[1:]) / seconds)

    def peer(self, name: str) -> float:
        data = self._records if name == "MXNet" else self._folders
        words = on_cores(
            1, peer_python(PEER_FOLDERS[name]), BENCH / "loader/peer_loaders.py", name, data
        )
        words += [BATCH, WARM_UP_BATCHES, PEER_IMAGES // BATCH - WARM_UP_BATCHES]
        outcome = run_together([Command(words, {"OMP_NUM_THREADS": "1"})])
        return float(outcome.json()["samples_per_sec"])


def _speed_rows(loading: Loading, repeats: int) -> list[Row]:
    sides: dict[str, Callable[[], float]] = {
        "one core": partial(loading.paceline, 1),
        "one core, RecordIO": partial(loading.paceline, 1, packed=True),
        "from the cache": loading.from_cache,
    }
    for name, folder in PEER_FOLDERS.items():
        if peer_runs(folder, "nvidia.dali" if name == "DALI" else folder):
            sides[name] = partial(loading.peer, name)
    if len(os.sched_getaffinity(0)) >= 2:
        sides["two cores"] = partial(loading.paceline, 2)
        sides["64 threads"] = partial(loading.paceline, 2, "--data-nthreads 64")
    rates: dict[str, list[float]] = {name: [] for name in [*PEER_FOLDERS, *sides]}
    for _ in range(repeats):
        for name, side in sides.items():
            rates[name].append(side())
            print(f"Loader     {name:25} {rates[name][-1]:8.1f} images/s")

    def row(what: str, ours: str, theirs: str, target: Target | None) -> Row:
        return Row(what, "images/s", rates[ours], theirs, rates[theirs], target, is_rate=True)

    rows = [
        row("Loader, one core", "one core", peer, PEER_TARGETS[peer])
        for peer in ("torchvision", "DALI")
    ]
    rows.append(row("From RecordIO", "one core, RecordIO", "MXNet", PEER_TARGETS["MXNet"]))
    rows.append(row("From the cache", "from the cache", "torchvision", FROM_CACHE))
    if "two cores" in rates:
        rows.append(row("Two cores", "two cores", "one core", TWO_CORES))
        rows.append(row("64 threads on two cores", "64 threads", "two cores", MANY_THREADS))
    return rows


def _write_records(path: Path, count: int) -> None:
    """Only the headers, which are all that an index is built from."""
    block = b"".join(
        struct.pack("<IIIfQQ", 0xCED7230A, 24, 0, label, 0, 0) for label in range(1000)
    )
    with path.open("wb") as file:
        for _ in range(count // 1000):
            file.write(block)


def _opening_rows(programs: Path, scratch: Path, repeats: int) -> list[Row]:
    """Times a whole worker that opens the data and takes no step."""
    costs: list[dict[str, list[float]]] = []
    for count in (IMAGENET_RECORDS, 10 * IMAGENET_RECORDS):
        data, indexes = scratch / "headers.rec", scratch / f"indexes{count}"
        _write_records(data, count)
        time.sleep(0.1)  # the index of a file that has only just changed is not kept
        words: list[str | int | Path] = [programs / "paceline-worker", "--data-train", data]
        words += ["--test-io", 1, "--max-steps", 0, "--batch-size", 1]
        words += ["--out", scratch / "run", "--overwrite"]
        command = Command(words, {"PACELINE_CACHE_DIR": str(indexes)})
        first, *later = [run_together([command]) for _ in range(1 + repeats)]
        stored = sum(path.stat().st_size for path in indexes.iterdir())
        if stored == 0:
            raise MeasurementError("no index was kept")
        print(
            f"Opening    {count:10,} records  {first.seconds:6.2f} s at first, then "
            f"{min(run.seconds for run in later):.2f} s and {later[0].peak_bytes / 1e6:.0f} MB"
        )
        costs.append(
            {
                "time": [run.seconds * 1e9 / count for run in later],
                "memory": [run.peak_bytes / count for run in later],
                "file": [stored / count],
            }
        )
    small, large = costs
    seconds = [cost * IMAGENET_RECORDS / 1e9 for cost in small["time"]]
    return [
        Row("Opening 1.3 million records", "s", seconds, "limit", [1], Target(1)),
        Row("Its peak memory", "bytes a record", small["memory"], "limit", [64], Target(1)),
        Row("Its index file", "bytes a record", small["file"], "limit", [64], Target(1)),
        Row("Opening 13 million", "ns a record", large["time"], "1.3", small["time"], LINEAR),
        Row("Its peak memory", "bytes a record", large["memory"], "1.3", small["memory"], LINEAR),
    ]


def measure(programs: Path, repeats: int, images: Path) -> list[Row]:
    # No other benchmark needs DALI, and it is large.
    subprocess.run([BENCH.parent / "scripts/peers.sh", "dali"], check=False)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        rows = _speed_rows(Loading(programs, images, scratch), repeats)
        return rows + _opening_rows(programs, scratch, repeats)
