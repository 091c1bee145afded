"""Checks that Paceline follows float32 DDP's losses as closely as that follows float64 DDP's.

Two workers train torchvision's ResNet-18 on Fashion-MNIST with SGD, and the example transformer
with AdamW, once with the update on the workers and once with it on the servers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def gap(first: list[float], second: list[float]) -> float:
    return max(abs(one - other) for one, other in zip(first, second, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parents[1] / "build")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "losses.json"
        launch = [build / "bin/paceline", "launch", "-n", "2", "--out", Path(folder) / "run"]
        script = [sys.executable, HERE / "ddp_worker.py", result, str(arguments.steps), "full"]
        environment = {**os.environ, "PYTHONPATH": str(build / "python")}
        job = subprocess.run(
            list(map(str, launch + script)), env=environment, capture_output=True, check=False
        )
        if job.returncode != 0:
            sys.stderr.buffer.write(job.stderr)
            return job.returncode
        networks = json.loads(result.read_text(encoding="utf-8"))
    passed = True
    for name, losses in networks.items():
        ddp = losses["ddp32"]
        allowed = gap(ddp, losses["ddp64"])
        print(f"{name}: the loss goes from {ddp[0]:.3f} to {ddp[-1]:.3f} in {len(ddp)} steps")
        print(f"  float32 DDP is within {allowed:.2e} of float64 DDP")
        for update in ("workers", "servers"):
            found = gap(losses[update], ddp)
            passed &= found <= allowed
            print(
                f"  the update on the {update} is within {found:.2e} of float32 DDP, and "
                f"{gap(losses[update], losses['ddp64']):.1e} of float64"
                + ("" if found <= allowed else ": too far")
            )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
