"""Validation loss and accuracy after local steps, beside sync at equal samples.

Four workers take local steps with H = 30 and int4, and with all else as in the sync job. One worker
alone takes as many steps as each of them, and so shows what the other three add. Figures are means
over the seeds. The examples' transformer learns 1,200 steps of 16 passages of 32 bytes a worker,
with AdamW at its default rate and at three times that. The demo's network learns Fashion-MNIST
for an epoch's samples a worker, in batches of 64.
"""

import statistics
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench import ROOT
from bench.harness.jobs import FASHION_MNIST_FLAGS, env_flags, launcher, summary_of
from bench.harness.options import add_only
from bench.harness.peers import TUNED_MALLOC, peer_python
from bench.results.rows import Row, Target, points_lost

WORKERS = 4
TEXT_STEPS = 1200
AT_MOST_2_PERCENT_HIGHER = Target("at most 2% higher", lambda row: row.ratio >= 1 / 1.02)


@dataclass(frozen=True)
class Mode:
    workers: int
    flags: Sequence[object] = ()


LOCAL = Mode(WORKERS, ("--local-steps", 30, "--wire-dtype", "int4"))
PEERS = {"sync": Mode(WORKERS), "one worker": Mode(1)}


def _text_loss(programs: Path, rate: float, mode: Mode, seed: int) -> float:
    path = f"{programs.parent / 'python'}:{ROOT / 'examples'}"
    variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, **TUNED_MALLOC}
    flags = env_flags(variables)
    script = [peer_python("torch"), Path(__file__).with_name("text_job.py")]
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as result:
        arguments = [result.name, seed, TEXT_STEPS, rate]
        summary_of(launcher(programs, mode.workers), *mode.flags, *flags, *script, *arguments)
        return float(result.read())


def _image_accuracy(programs: Path, mode: Mode, seed: int) -> float:
    worker = ["paceline-worker", "--network", "convnet", *FASHION_MNIST_FLAGS, "--seed", seed]
    worker += ["--batch-size", 64, "--num-epochs", mode.workers]
    summary = summary_of(launcher(programs, mode.workers), *mode.flags, *worker)
    return float(100 * summary["val_accuracy"])


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    add_only(parser)


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    cases: list[tuple[str, str, Callable[[Mode, int], float], Target | None]] = [
        ("transformer", "loss", partial(_text_loss, programs, 1e-3), AT_MOST_2_PERCENT_HIGHER),
        ("3 times its rate", "loss", partial(_text_loss, programs, 3e-3), None),
        ("convnet", "% right", partial(_image_accuracy, programs), points_lost(1)),
    ]
    for case, unit, train, target in cases:
        if options.only not in case:
            continue
        figures = {}
        for name, mode in {"local steps": LOCAL, **PEERS}.items():
            figures[name] = [train(mode, seed) for seed in options.seeds]
            print(f"{case}, {name}:", *(f"{figure:.4f}" for figure in figures[name]))
        for peer in PEERS:
            yield Row(
                case,
                unit,
                figures["local steps"],
                peer,
                figures[peer],
                target if peer == "sync" else None,
                is_rate=unit != "loss",
                average=statistics.mean,
            )
