"""Fine-tunes a pretrained GPT-2 with two workers, in full and with LoRA, beside torchrun.

Both with its DDP unchanged and with DistributedOptimizer, the loss must fall, the weights must be
torchrun's to the bit, and the servers must hold less than twice the trainable values. The model is
downloaded from the Hugging Face Hub.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from bench.harness.jobs import launcher, run_job
from bench.harness.peers import peer_python, torchrun
from bench.harness.processes import MeasurementError, run_together

HERE = Path(__file__).resolve().parent
WAYS = {"ddp": "unchanged DDP", "optimizer": "DistributedOptimizer"}


def result_in(output: str) -> Any:
    return json.loads(output.partition("RESULT ")[2].partition("\n")[0])


def check(build: Path, model: str, extent: str, steps: int) -> bool:
    python, script = peer_python("frameworks"), [HERE / "finetune_worker.py", model]
    peer = result_in(run_together(torchrun(python, None, [*script, "ddp", extent, steps])).output)
    variables = {"PYTHONPATH": str(build / "python"), "OMP_NUM_THREADS": "1"}
    passed = True
    for way, title in WAYS.items():
        start = launcher(build / "bin", 2)
        with run_job(start, python, *script, way, extent, steps, **variables) as job:
            ours = result_in(job.outcome.output)
            saved = (job.directory / "model.safetensors").exists()
        held = sum(shard["bytes"] for shard in job.summary["shards"]) / 4 / ours["trainable"]
        first, *_, last = ours["losses"]
        equal = ours["weights"] == peer["weights"]
        right = equal and last < first and 1 <= held < 2 and saved and job.summary["steps"] == steps
        print(
            f"{extent}, {title}: the loss goes from {first:.3f} to {last:.3f} in "
            f"{job.summary['steps']} steps, to {'' if equal else 'NOT '}torchrun's weights. "
            f"The servers hold {held:.2f} times the {ours['trainable']:,} trainable values"
            + ("." if right else ": wrong.")
        )
        passed &= right
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parents[1] / "build")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    build = options.build.resolve()
    outcomes = [check(build, options.model, extent, options.steps) for extent in ("lora", "full")]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MeasurementError as error:
        sys.exit(f"error: {error}")
