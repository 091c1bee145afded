"""Memory, step time and checkpoints of a table of 100 million rows, beside one of a tenth of that.

Two workers and two servers on this machine train a growing table of width 16 with row-wise Adagrad.
A timed step looks up and pushes 16,384 ids on each worker, drawn evenly from the whole table. Peaks
are the kernel's counts of resident memory, over two checkpoints and the table's export. A million
rows need 100 MB of memory, and 170 MB in the folder for temporary files.
"""

import json
import statistics
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import ROOT
from bench.harness.jobs import launcher
from bench.harness.memory import PYTHON, SCHEDULER, SERVER, peaks_until_end
from bench.harness.options import positive
from bench.harness.peers import peer_program
from bench.harness.processes import Command, MeasurementError, in_background
from bench.results.rows import Row, at_most, at_most_times

WORKERS = SERVERS = 2
ROW_BYTES = 16 * 4


def train(programs: Path, rows: int) -> Any:
    """What size_job.py has found, and the `peaks` of the job's programs."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder) / "run"
        words = [*launcher(programs, WORKERS), "-s", SERVERS, "--out", run]
        words += [*peer_program("torch", "tables.size_job"), run, rows]
        command = Command(words, {"PYTHONPATH": f"{ROOT}:{programs.parent / 'python'}"})
        with in_background([command]) as (job,):
            peaks = peaks_until_end(job)
        lines = (run / "logs/worker-0.log").read_text(encoding="utf-8").splitlines()
        found = json.loads(next(line for line in lines if line.startswith("{")))
        exported = (run / "model.safetensors").stat().st_size
    if found["rows"] != rows or len(found["server_bytes"]) != SERVERS:
        servers = len(found["server_bytes"])
        raise MeasurementError(f"{rows} ids have made {found['rows']} rows on {servers} servers")
    if exported < rows * ROW_BYTES:
        raise MeasurementError(f"the model file has {exported} bytes, too few for {rows} rows")
    print(
        f"{rows:,} rows: made in {found['filling_seconds']:.1f} s, a step in "
        f"{statistics.median(found['step_ms']):.1f} ms, a checkpoint of "
        f"{found['full']['bytes'] / 1e9:.2f} GB, an export of {exported / 1e9:.2f} GB"
    )
    return found | {"peaks": peaks}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--millions", type=positive, default=100, help="of rows (100)")


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    rows = options.millions * 1_000_000
    small, large = train(programs, rows // 10), train(programs, rows)
    case, peer = f"{options.millions} million rows", f"{options.millions / 10:g} million"
    held, peak = sum(large["server_bytes"]) / rows, sum(large["peaks"][SERVER]) / rows
    yield Row(f"{case}, all servers", "bytes a row", [held], target=at_most(100))
    yield Row("their peak", "bytes a row", [peak])
    for whose, program in (("a worker's", PYTHON), ("the scheduler's", SCHEDULER)):
        ours, theirs = ([max(job["peaks"][program]) / 1e6] for job in (large, small))
        yield Row(f"{whose} peak", "MB", ours, peer, theirs, at_most_times(1.1))
    # The results file would otherwise hold every step.
    ours, theirs = (statistics.quantiles(job["step_ms"], n=4) for job in (large, small))
    yield Row("a step", "ms", ours, peer, theirs, at_most_times(1.5))
    full, changed = large["full"], large["changed"]
    case, share = "a checkpoint after 1% changed", 100 * changed["bytes"] / full["bytes"]
    yield Row(case, "% of a full one's bytes", [share], target=at_most(3))
    yield Row("its time", "s", [changed["seconds"]], "a full one", [full["seconds"]])
