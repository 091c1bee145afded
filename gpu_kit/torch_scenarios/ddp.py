"""Checks scripts that use DDP and have no edit: two workers over Gloo, and one over NCCL."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from gpu_kit.torch_scenarios.ddp_worker import ALONE, HOST_GROUP, SCENARIOS, STEPS
from gpu_kit.torch_scenarios.job import END_SECONDS, START_SECONDS, JobError, launch, time_limit
from gpu_kit.torch_scenarios.rows import Rows

_SCENARIO_SECONDS = 75  # most of it for torch.compile


def check(
    rows: Rows,
    device: str,
    backend: str,
    workers: int,
    names: list[str],
    holds: Callable[[Any], bool],
) -> None:
    """`holds` judges the job's summary."""
    pending = [*names, "the summary"]

    def title(name: str) -> str:
        return f"unchanged DDP over {backend}, {workers} worker{'s' * (workers > 1)}: {name}"

    try:
        with launch("ddp_worker", [device, backend, *names], workers) as job:
            job.receive("started", time_limit(START_SECONDS, device))
            for name in names:
                answers = job.receive(name, time_limit(_SCENARIO_SECONDS, device))
                problem = max(answer["problem"] for answer in answers)
                rows.add(title(pending.pop(0)), "failed" if problem else "ok", problem)
            job.require_success(time_limit(END_SECONDS, device))
            summary = job.summary()
            detail = f"{summary['steps']} steps; observed: {summary['observed']}"
            rows.add(title(pending.pop()), "ok" if holds(summary) else "failed", detail)
    except JobError as error:
        for name in pending:
            rows.add(title(name), "failed", str(error))


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}.ddp", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    device = parser.parse_args().device
    rows = Rows()
    names = [n for n, each in SCENARIOS.items() if device == "cuda" or not each.sync_batch_norm]
    steps = 2 * sum(STEPS - SCENARIOS[name].scaled for name in names)
    check(
        rows, device, "gloo", 2, names, lambda run: (run["steps"], run["observed"]) == (steps, None)
    )
    backend = "nccl" if device == "cuda" else "gloo"
    alone = [ALONE, HOST_GROUP]
    check(rows, device, backend, 1, alone, lambda run: run["steps"] == STEPS and run["observed"])
    return int(rows.failed)


if __name__ == "__main__":
    sys.exit(main())
