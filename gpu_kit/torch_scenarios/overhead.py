"""The cost of DistributedOptimizer: a step's time beside plain PyTorch's in the same processes.

One worker has the device to itself, and shows the whole cost. But it sends nothing when the update
is on the workers, so that mode is measured with two. Those share the device, also in plain PyTorch,
and one can compute while the other waits.
"""

import argparse
import sys
from typing import Any

from gpu_kit.torch_scenarios.job import END_SECONDS, START_SECONDS, JobError, launch, time_limit
from gpu_kit.torch_scenarios.rows import Rows

_PLAIN = "plain PyTorch"
_MODES_BY_WORKERS = {1: ("servers", "overlap_forward"), 2: ("workers", "overlap_forward")}
_MODE_SECONDS = 60


def measure(rows: Rows, device: str, workers: int) -> None:
    pending = list(_MODES_BY_WORKERS[workers])

    def name(mode: str) -> str:
        return f"cost of {mode}, {'one worker' if workers == 1 else 'two workers on one device'}"

    try:
        with launch("overhead_worker", [device, _PLAIN, *pending], workers) as job:
            plain = _slowest(job.receive(_PLAIN, time_limit(START_SECONDS + _MODE_SECONDS, device)))
            while pending:
                ours = _slowest(job.receive(pending[0], time_limit(_MODE_SECONDS, device)))
                if len(pending) == 1:
                    job.require_success(time_limit(END_SECONDS, device))
                _add_row(rows, name(pending.pop(0)), ours, plain)
    except JobError as error:
        for mode in pending:
            rows.add(name(mode), "failed", str(error))


def _slowest(messages: list[dict[str, Any]]) -> dict[str, Any]:
    return max(messages, key=lambda message: message["seconds"])


def _add_row(rows: Rows, name: str, ours: dict[str, Any], plain: dict[str, Any]) -> None:
    # The same training, but for rounding errors, which a deep network in bfloat16 magnifies.
    if not 0 < plain["fall"] / 2 < ours["fall"] < 2 * plain["fall"]:
        falls = f"{ours['fall']:.3g}, and in {_PLAIN} by {plain['fall']:.3g}"
        rows.add(name, "failed", f"the loss fell by {falls}")
        return
    rows.add(
        name,
        "ok",
        f"{plain['seconds'] / ours['seconds']:.0%} of the speed of {_PLAIN}: "
        f"{1000 * ours['seconds']:.1f} ms a step against {1000 * plain['seconds']:.1f} "
        f"({ours['workload']})",
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        prog=f"python -m {__package__}.overhead",
        description="Measures the cost of DistributedOptimizer over plain PyTorch.",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    device = parser.parse_args().device
    rows = Rows()
    for workers in _MODES_BY_WORKERS:
        measure(rows, device, workers)
    return int(rows.failed)


if __name__ == "__main__":
    sys.exit(main())
