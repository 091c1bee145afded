"""Paced jobs with something wrong with them: slow files, few cores, a thin link, and so on."""

import os
import shlex
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from bench.harness.hosts import make_hosts
from bench.harness.jobs import UNTIMED_STEPS, FinishedJob, launcher, run_job
from bench.harness.photographs import link_photographs
from bench.harness.processes import Words, run
from bench.verdict.slowdowns import Starvation, slow_copy, starving

PHOTOS = 4000
FEW_PHOTOS = 1000
FEWEST_STEPS = 6
# The batches that a loader prepared during warm-up make a shorter run look faster than it is.
FEWEST_LOADED_STEPS = 24


@dataclass(frozen=True)
class Job:
    network: str
    rate: float  # of each worker's paced device, in samples a second
    batch: int = 64
    workers: int = 1
    servers: int | None = None  # none: one for each host; zero: no daemons
    mode: Literal["sync", "async"] = "sync"
    flags: tuple[str, ...] = ()

    data: Literal["synthetic", "photos", "few", "packed"] = "synthetic"
    storage: tuple[float, float] | None = None  # milliseconds a read, and megabytes a second
    cores: int | None = None  # that each worker may use
    links: tuple[float, ...] = ()  # in Mbit/s; each is a test host with one worker
    slow: tuple[int, float] | None = None  # a rank, and its device's rate
    starved: tuple[int, Starvation] | None = None  # with the server's rank


def _summary_with_last_epoch(job: FinishedJob) -> Any:
    summary, epochs = job.summary, job.events("epoch")
    for before, epoch in pairwise(epochs):
        if epoch["samples"] == epochs[0]["samples"]:
            seconds = epoch["seconds"] - before["seconds"]
            summary["last_epoch_samples_per_sec"] = epoch["samples"] / seconds
    return summary


class JobRunner:
    """Runs jobs on the JPEG photographs in `images`, which are repeated if there are few."""

    def __init__(self, programs: Path, images: Path, scratch: Path) -> None:
        self._programs = programs
        self._images = images
        self._scratch = scratch

    def _records(self, kind: str) -> Path:
        path = self._scratch / f"{kind}.rec"
        if path.exists():
            return path
        if kind == "packed":
            source = [self._records("photos"), "--resize", 256]
        else:
            count = FEW_PHOTOS if kind == "few" else PHOTOS
            link_photographs(self._images, count, self._scratch / kind)
            source = [self._scratch / kind]
        run(self._programs / "paceline-pack", *source, path)
        return path

    def _worker(self, job: Job, flags: Words) -> Words:
        def command(rate: float) -> Words:
            words = [self._programs / "paceline-worker", *flags, "--paced-rate", f"{rate:g}"]
            cores = sorted(os.sched_getaffinity(0))[: job.cores]
            return ["taskset", "-c", ",".join(map(str, cores)), *words]

        if job.slow is None:
            return command(job.rate)
        rank, rate = job.slow
        slow, usual = (shlex.join(map(str, command(each))) for each in (rate, job.rate))
        return ["sh", "-c", f'[ "$PACELINE_RANK" = {rank} ] && exec {slow}; exec {usual}']

    def run(self, job: Job, samples: float, keep: Path | None = None) -> Any:
        """The summary of a job that trains on about so many samples after its warm-up."""
        fewest = FEWEST_STEPS if job.data == "synthetic" else FEWEST_LOADED_STEPS
        steps = UNTIMED_STEPS + max(fewest, round(samples / job.batch / job.workers))
        flags = ["--network", job.network, "--batch-size", job.batch, *job.flags]
        flags += ["--max-steps", steps * (job.workers if job.mode == "async" else 1)]
        if job.mode == "async":
            flags += ["--kv-store", "dist_async"]
        with ExitStack() as stack:
            if job.data == "synthetic":
                flags += ["--benchmark", 1]
            else:
                records = self._records(job.data)
                if job.storage is not None:
                    folder = stack.enter_context(slow_copy(self._scratch, *job.storage))
                    records = folder / records.name
                flags += ["--data-train", records, "--num-epochs", 1000]
            hosts = None
            if job.links:
                hosts = stack.enter_context(make_hosts(len(job.links)))
                for host, mbits in enumerate(job.links, 1):
                    hosts.shape(host, mbits)
            start, rest = self._worker(job, flags), ["--keep-checkpoints", 0]
            if job.servers != 0:
                rest += start if job.servers is None else ["-s", job.servers, *start]
                start = launcher(self._programs, job.workers, hosts)
            if job.starved is not None:
                stack.enter_context(starving(*job.starved))
            with run_job(start, *rest, PACELINE_CACHE_DIR=str(self._scratch / "indexes")) as ended:
                if keep is not None:
                    models = shutil.ignore_patterns("*.safetensors")
                    shutil.copytree(ended.directory, keep, ignore=models)
                return _summary_with_last_epoch(ended)
