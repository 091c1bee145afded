"""Stage 4: JPEG files through two workers and a server, stopped and resumed."""

import filecmp
import json
import math
import signal
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpu_kit.context import CPU, Context, attempt
from gpu_kit.jpeg_folders import find_jpegs, link_repeats, make_jpegs
from gpu_kit.programs import LAUNCH, Program, flag_words, read_summary, run_program
from gpu_kit.rows import FAILED, OK, Row

WORKERS = 2
EPOCHS = 2
# The last losses must be under this share of the first, and of the loss of guessing.
LEARNED = 0.8


@dataclass(frozen=True)
class Form:
    network: str
    side: int
    stored_side: int  # of the JPEGs that the kit makes
    classes: int
    batch: int  # of each worker
    steps: int  # of each epoch
    rate: float


FULL = Form("resnet50", side=224, stored_side=320, classes=20, batch=64, steps=80, rate=0.02)
SMALL = Form(
    "resnet --num-layers 8", side=16, stored_side=48, classes=4, batch=8, steps=30, rate=0.1
)


def launch_command(context: Context, form: Form, run: Path, deterministic: bool) -> list[object]:
    flags = {
        "--image-shape": f"3,{form.side},{form.side}",
        "--data-train": "train",
        "--data-val": "val",
        "--max-bad-samples": 0,
        "--dtype": context.dtype,
        "--deterministic": int(deterministic),
        "--kv-store": "dist_device_sync",
        "--batch-size": form.batch,
        "--num-epochs": EPOCHS,
        "--lr": form.rate,
        "--zero-init-residual": 1,
        "--disp-batches": 1,
    }
    launch = [*LAUNCH, "-n", WORKERS, "-s", 1, "--out", run, "--resume", "auto"]
    worker = ["paceline-worker", "--network", *form.network.split(), *context.device_flags]
    return [*launch, *worker, *flag_words(flags)]


def judge_learning(name: str, run: Path, classes: int) -> Row:
    events = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    # JSON has null for a loss that is not finite.
    losses = [event["loss"] for event in events if event["event"] == "train"]
    losses = [math.nan if loss is None else loss for loss in losses]
    last = statistics.fmean(losses[-len(losses) // 5 :])
    limit = LEARNED * min(losses[0], math.log(classes))
    summary = read_summary(run)
    detail = (
        f"loss {losses[0]:.2f} to {last:.2f} (limit {limit:.2f}) in {summary['steps']} steps, "
        f"{summary['samples_per_sec']:.0f} images/s, bound by {summary['bottleneck']}"
    )
    return Row(name, OK if last < limit else FAILED, detail)


def train(name: str, command: list[object], run: Path, classes: int) -> Iterator[Row]:
    run_program(command)
    yield judge_learning(name, run, classes)


def stop_and_resume(
    name: str, command: list[object], run: Path, unstopped: Path, after_steps: int
) -> Iterator[Row]:
    job, steps = Program(command), 0
    for line in job:
        if "Batch [" in line and (steps := steps + 1) == after_steps:
            job.process.send_signal(signal.SIGTERM)
    if job.process.returncode == 0:
        yield Row(name, FAILED, "the job ran to its end, although it was to be stopped")
        return
    if job.process.returncode != 128 + signal.SIGTERM:
        raise job.failure()

    run_program(command)
    summary = read_summary(run)
    step, total = summary["resumed_from_step"], summary["steps"]
    if step is None or not after_steps <= step < total:
        detail = f"it was stopped after step {after_steps}, and went on from {step or 'the start'}"
        yield Row(name, FAILED, detail)
        return
    equal = filecmp.cmp(run / "model.safetensors", unstopped / "model.safetensors", shallow=False)
    verdict = "equal the bytes" if equal else "differ from those"
    detail = f"at step {step} of {total}; the weights {verdict} of the run that was not stopped"
    yield Row(name, OK if equal else FAILED, detail)


def rows(context: Context) -> Iterator[Row]:
    form = FULL if context.full_size else SMALL
    if context.images is None:
        classes = make_jpegs(Path("made"), form.classes, form.stored_side)
    else:
        classes = find_jpegs(Path(context.images), form.classes)
    # The last batch of an epoch is short, and so is that of the validation.
    link_repeats(classes, Path("train"), WORKERS * form.batch * form.steps - 3)
    link_repeats(classes, Path("val"), WORKERS * form.batch + 5)
    files = sum(map(len, classes.values()))
    source = f"{files} {'drawn' if context.images is None else 'given'} JPEGs"
    job = f"{form.network.replace(' --num-layers ', '-')}, {context.dtype}, {source}"

    if context.device != CPU:
        name, tuned = f"{job}, tuned", Path("tuned")
        command = launch_command(context, form, tuned, deterministic=False)
        yield from attempt(name, train(name, command, tuned, len(classes)))

    name, whole = f"{job}, deterministic", Path("whole")
    command = launch_command(context, form, whole, deterministic=True)
    yield from attempt(name, train(name, command, whole, len(classes)))

    name, stopped = "stopped by SIGTERM and resumed", Path("stopped")
    command = launch_command(context, form, stopped, deterministic=True)
    yield from attempt(name, stop_and_resume(name, command, stopped, whole, form.steps // 6))
