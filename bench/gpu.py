"""Trains ResNet-50 and AlexNet on one GPU beside PyTorch, and fails if a target is missed."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from processes import (
    BENCH,
    BUILD,
    Command,
    MeasurementError,
    peer_python,
    run_benchmark,
    run_together,
)
from report import Row, Target, hardware, table

SPEED = Target(1.1)
KEPT_THROUGH_SERVER = Target(0.95)

# Our names, and torchvision's.
NETWORKS = {"resnet50": "resnet50", "alexnet-tv": "alexnet"}
IMAGE_BYTES = 3 * 224 * 224
# For each parameter, a server reads the gradient, reads and writes the weight and its momentum, and
# writes the reply.
SERVER_BYTES = 24


@dataclass(frozen=True)
class Setup:
    programs: Path
    python: Path
    gpu: int | None  # None: the CPU
    batch: int
    steps: int
    servers: int

    def device_flags(self) -> list[str | int]:
        return ["--cpu-devices", 1] if self.gpu is None else ["--gpus", self.gpu]

    def torch(self, *arguments: str | int) -> Any:
        device = "cpu" if self.gpu is None else f"cuda:{self.gpu}"
        words: list[str | int | Path] = [self.python, BENCH / "gpu_torch.py", device, *arguments]
        return run_together([Command(words)]).json()

    def paceline(self, network: str, dtype: str, through_server: bool) -> float:
        flags = (
            f"--network {network} --dtype {dtype} --benchmark 1 --batch-size {self.batch} "
            f"--max-steps {self.steps} --lr 0.001 --mom 0.9 --wd 0.0001"
        )
        worker = [self.programs / "paceline-worker", *flags.split(), *self.device_flags()]
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder) / "run"
            launch = [self.programs / "paceline", "launch", "-n", 1, "-s", self.servers]
            words: list[Any] = (
                [*launch, "--out", out, *worker, "--kv-store", "dist_device_sync"]
                if through_server
                else [*worker, "--kv-store", "device", "--out", out]
            )
            run_together([Command(words)])
            return float(json.loads((out / "summary.json").read_text())["samples_per_sec"])


def install_torch(python: Path) -> None:
    check = [str(python), "-c", "import torch, torchvision"]
    if python.exists() and subprocess.run(check, capture_output=True).returncode == 0:
        return
    folder = python.parent.parent
    print(f"Installing PyTorch for GPUs into {folder}", flush=True)
    for words in (
        [sys.executable, "-m", "venv", "--clear", str(folder)],
        [str(python), "-m", "pip", "install", "--quiet", "torch", "torchvision"],
    ):
        if subprocess.run(words).returncode != 0:
            raise MeasurementError(
                "cannot install PyTorch; name a Python that has it with --python"
            )


def bounds(setup: Setup, host: Any, parameters: int) -> dict[str, float]:
    """The images a second that each link would allow, if nothing else took any time."""
    model = 4 * parameters
    seconds = {
        "PCIe bound": max(
            model / host["download"], (model + setup.batch * IMAGE_BYTES) / host["upload"]
        ),
        "memory bound": SERVER_BYTES * parameters / (host["memory"] * setup.servers),
    }
    return {name: setup.batch / time for name, time in seconds.items()}


def measure(setup: Setup, host: Any, network: str, dtype: str, repeats: int) -> list[Row]:
    alone: list[float] = []
    served: list[float] = []
    theirs: list[float] = []
    for _ in range(repeats):
        alone.append(setup.paceline(network, dtype, through_server=False))
        served.append(setup.paceline(network, dtype, through_server=True))
        peer = setup.torch(NETWORKS[network], dtype, setup.batch, setup.steps)
        theirs.append(peer["samples_per_sec"])
        print(
            f"{network}: {alone[-1]:.1f} images/s, {served[-1]:.1f} through a server, "
            f"PyTorch {theirs[-1]:.1f}",
            flush=True,
        )

    def row(
        what: str, ours: list[float], peer: str, figures: list[float], target: Target | None
    ) -> Row:
        judged = None if setup.gpu is None else target
        return Row(f"{network}, {what}", "images/s", ours, peer, figures, judged, is_rate=True)

    rows = [row("device store", alone, "PyTorch", theirs, SPEED)]
    if network == "resnet50":
        return [*rows, row("local server", served, "device store", alone, KEPT_THROUGH_SERVER)]
    limits = bounds(setup, host, peer["parameters"])
    return [
        *rows,
        row("local server", served, "device store", alone, None),
        *(row("local server", served, name, [limit], None) for name, limit in limits.items()),
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench gpu", description=__doc__)
    # In a bundle, the programs lie beside this folder.
    build = BUILD if BUILD.is_dir() else BENCH.parent
    parser.add_argument("--build", type=Path, default=build, help="the folder that holds bin/")
    parser.add_argument("--gpu", type=int, default=0, help="which GPU (default: 0)")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: bfloat16 if the GPU has it, or else float16",
    )
    parser.add_argument("--batch-size", type=int, default=256, help="default: 256")
    parser.add_argument("--steps", type=int, default=100, help="of each run (default: 100)")
    parser.add_argument("--servers", type=int, default=1, help="on this host (default: 1)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--python", type=Path, help="one with PyTorch (default: install one)")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on the CPU, only to check this script"
    )
    arguments = parser.parse_args()
    if min(arguments.batch_size, arguments.servers, arguments.repeats) < 1 or arguments.steps < 5:
        parser.error("--batch-size, --servers and --repeats start at 1, and --steps at 5")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    setup = Setup(
        programs=arguments.build / "bin",
        python=arguments.python or peer_python("torch-gpu"),
        gpu=None if arguments.rehearse else arguments.gpu,
        batch=arguments.batch_size,
        steps=arguments.steps,
        servers=arguments.servers,
    )
    # Before gigabytes are downloaded; and the speed of wrong answers is of no interest.
    checks = [setup.programs / "paceline-selftest", *setup.device_flags(), "--only", "stream,train"]
    run_together([Command(checks)])
    if arguments.python is None:
        install_torch(setup.python)
    host = setup.torch("probe")
    usual = "float32" if setup.gpu is None else "bfloat16" if host["has_bfloat16"] else "float16"
    dtype = arguments.dtype or usual
    rows = [
        row for name in NETWORKS for row in measure(setup, host, name, dtype, arguments.repeats)
    ]

    print(f"\n{host['card']}; {hardware()}; {host['setup']}")
    print(
        f"{dtype}, batch {setup.batch}; {host['upload'] / 1e9:.1f} GB/s to the device, "
        f"{host['download'] / 1e9:.1f} back, and {host['memory'] / 1e9:.1f} through one core"
    )
    print(f"\n{table(rows)}\n")
    if setup.gpu is None:
        print("This was a rehearsal on the CPU, and says nothing about a GPU.")
    return 1 if any(row.verdict == "MISSED" for row in rows) else 0


if __name__ == "__main__":
    run_benchmark(main)
