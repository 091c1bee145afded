"""Speed of the input pipeline beside other loaders, and the cost of opening a large data set."""

import os
import statistics
import struct
import subprocess
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from bench import ROOT
from bench.harness.jobs import FinishedJob, run_job
from bench.harness.options import add_images, add_repeats
from bench.harness.peers import peer_program, peer_runs
from bench.harness.photographs import link_photographs
from bench.harness.processes import MeasurementError, on_cores, run
from bench.harness.timing import by_turns
from bench.results.rows import Row, below, times

BATCH = 50
WARM_UP_BATCHES = 3
# About how many images a side loads in one run, so that each takes a few seconds.
PEER_IMAGES = 1500
OUR_IMAGES = 3000
CACHED_EPOCHS = 3
IMAGENET_RECORDS = 1_300_000

PEER_FOLDERS = {"torchvision": "torch", "DALI": "dali", "MXNet": "mxnet"}
# A side, what it is set beside, and the target.
COMPARISONS = (
    ("one core", "torchvision", times(2.5)),
    ("one core", "DALI", times(1.6)),
    ("from RecordIO", "MXNet", None),
    ("from the cache", "torchvision", times(8)),
    ("two cores", "one core", times(1.85)),
    ("64 threads", "two cores", times(0.95)),
)


class Loading:
    """The same images, as class folders for torchvision and DALI and as RecordIO for MXNet."""

    def __init__(self, programs: Path, images: Path, scratch: Path) -> None:
        self._programs = programs
        self._scratch = scratch
        self._folders = scratch / "images"
        self._records = scratch / "images.rec"
        link_photographs(images, PEER_IMAGES, self._folders)
        run(programs / "paceline-pack", self._folders, self._records)

    def _test_io(
        self, cores: int, epochs: int, flags: str, data: Path
    ) -> AbstractContextManager[FinishedJob]:
        start = [*on_cores(cores), self._programs / "paceline-worker", "--data-train", data]
        words = f"--test-io 1 --batch-size {BATCH} --num-epochs {epochs} {flags}".split()
        return run_job(start, *words, PACELINE_CACHE_DIR=str(self._scratch / "indexes"))

    def paceline(self, cores: int, flags: str = "", packed: bool = False) -> float:
        epochs = cores * OUR_IMAGES // PEER_IMAGES
        with self._test_io(cores, epochs, flags, self._records if packed else self._folders) as job:
            return float(job.summary["samples_per_sec"])

    def from_cache(self) -> float:
        """The rate after the epoch that fills the cache."""
        with self._test_io(1, 1 + CACHED_EPOCHS, "--cache-gb 1", self._folders) as job:
            epochs = job.events("epoch")
        seconds = epochs[-1]["seconds"] - epochs[0]["seconds"]
        return float(sum(epoch["samples"] for epoch in epochs[1:]) / seconds)

    def peer(self, name: str) -> float:
        data = self._records if name == "MXNet" else self._folders
        words = [*on_cores(1), *peer_program(PEER_FOLDERS[name], "loader.peer_loaders"), name, data]
        words += [BATCH, WARM_UP_BATCHES, PEER_IMAGES // BATCH - WARM_UP_BATCHES]
        return float(run(*words, OMP_NUM_THREADS="1").json()["samples_per_sec"])


def _speed_rows(loading: Loading, repeats: int) -> Iterator[Row]:
    sides: dict[str, Callable[[], float]] = {
        "one core": partial(loading.paceline, 1),
        "from RecordIO": partial(loading.paceline, 1, packed=True),
        "from the cache": loading.from_cache,
    }
    for name, folder in PEER_FOLDERS.items():
        if peer_runs(folder, "nvidia.dali" if name == "DALI" else folder):
            sides[name] = partial(loading.peer, name)
    if len(os.sched_getaffinity(0)) >= 2:
        sides["two cores"] = partial(loading.paceline, 2)
        sides["64 threads"] = partial(loading.paceline, 2, "--data-nthreads 64")
    print("Images a second")
    rates = by_turns(sides, repeats)
    for side, peer, target in COMPARISONS:
        if side in rates:
            yield Row(
                side, "images/s", rates[side], peer, rates.get(peer, []), target, is_rate=True
            )


def _write_records(path: Path, count: int) -> None:
    """Only the headers, which are all that an index is built from."""
    block = b"".join(
        struct.pack("<IIIfQQ", 0xCED7230A, 24, 0, label, 0, 0) for label in range(1000)
    )
    with path.open("wb") as file:
        for _ in range(count // 1000):
            file.write(block)


def _opening_costs(programs: Path, scratch: Path, count: int, repeats: int) -> list[list[float]]:
    """Seconds, peak bytes and index bytes of a worker that opens the data and takes no step."""
    data, indexes = scratch / "headers.rec", scratch / f"indexes{count}"
    _write_records(data, count)
    time.sleep(0.1)  # the index of a file that has only just changed is not kept
    words = [programs / "paceline-worker", "--data-train", data, "--out", scratch / "run"]
    words += ["--overwrite", "--test-io", 1, "--max-steps", 0, "--batch-size", 1]
    first, *later = [run(*words, PACELINE_CACHE_DIR=str(indexes)) for _ in range(1 + repeats)]
    stored = sum(path.stat().st_size for path in indexes.iterdir())
    if stored == 0:
        raise MeasurementError("no index was kept")
    print(f"Opening {count:,} records for the first time: {first.seconds:.2f} s")
    return [[each.seconds for each in later], [each.peak_bytes for each in later], [stored]]


def _opening_rows(programs: Path, scratch: Path, repeats: int) -> Iterator[Row]:
    seconds, memory, index = _opening_costs(programs, scratch, IMAGENET_RECORDS, repeats)
    yield Row("reopening 1.3 million records", "s", seconds, target=below(1))
    for case, sizes in (("its memory", memory), ("its index", index)):
        each = [size / IMAGENET_RECORDS for size in sizes]
        yield Row(case, "bytes/record", each, target=below(64))
    # Ten times the records must cost at most ten times as much.
    larger = _opening_costs(programs, scratch, 10 * IMAGENET_RECORDS, repeats)
    for what, large, small in (("time", larger[0], seconds), ("memory", larger[1], memory)):
        growth = statistics.median(large) / statistics.median(small)
        yield Row(f"13 million, {what}", "times that", [growth], target=below(10))


def add_options(parser: ArgumentParser) -> None:
    add_repeats(parser)
    add_images(parser)


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    # No other benchmark needs DALI, and it is large.
    subprocess.run([ROOT / "scripts/peers.sh", "dali"], check=False)
    with tempfile.TemporaryDirectory() as folder:
        yield from _speed_rows(Loading(programs, options.images, Path(folder)), options.repeats)
        yield from _opening_rows(programs, Path(folder), options.repeats)
