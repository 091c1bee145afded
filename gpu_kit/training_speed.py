"""Stage 5: images a second beside PyTorch, eager and compiled, and through a local server."""

import shutil
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_kit.context import Context, attempt
from gpu_kit.programs import LAUNCH, flag_words, read_summary, run_for_object, run_program
from gpu_kit.rows import MISSED, NOT_RUN, OK, Row

EAGER = "beside eager PyTorch"
COMPILED = "beside torch.compile"
SERVED = "through a local server"
SERVED_16 = "through a local server, bfloat16 wire"
# The least ratios.
TARGETS = {
    ("resnet50", EAGER): 1.3,
    ("resnet50", COMPILED): 1.0,
    ("resnet50", SERVED): 0.95,
    ("alexnet-tv", EAGER): 1.0,
}
# For each parameter, a server reads the gradient, reads and writes the weight and its momentum, and
# writes the reply.
SERVER_BYTES = 24


@dataclass(frozen=True)
class Rates:
    """Images a second, in each repeat."""

    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        digits = 0 if self.median >= 100 else 1
        spread = f" ({min(self.values):.{digits}f}-{max(self.values):.{digits}f})"
        return f"{self.median:.{digits}f}{spread if len(self.values) > 1 else ''}"


def judge(context: Context, network: str, what: str, ours: Rates, other: Rates, note: str) -> Row:
    name, ratio = f"{network} {what}", ours.median / other.median
    target = TARGETS.get((network, what))
    figures = f"{ours} images/s for {other}{note}"
    if not context.full_size:
        return Row(
            name, NOT_RUN, f"it needs a GPU. A small rehearsal gave {figures}", context.device
        )
    if target is None:
        return Row(name, OK, f"{ratio:.3f}x, no target; {figures}")
    return Row(
        name, OK if ratio >= target else MISSED, f"{ratio:.3f}x, target {target}x; {figures}"
    )


class Measurements:
    """Of one network."""

    def __init__(self, context: Context, network: str) -> None:
        self._context = context
        self._network = network
        self._steps = context.chosen_steps or (100 if context.full_size else 5)
        self._alone: Rates | None = None
        self._summary: Any = None  # of Paceline's last run

    def beside_pytorch(self, what: str) -> Iterator[Row]:
        context, ours = self._context, self._alone_rates()
        mode = "compiled" if what == COMPILED else "eager"
        theirs = Rates(self._pytorch(mode, self._network, self._steps)["rates"])
        note = f"; {context.dtype}, batch {context.batch}"
        yield judge(context, self._network, what, ours, theirs, note)

    def through_server(self, what: str) -> Iterator[Row]:
        alone = self._alone_rates()
        served = self._paceline(wire="bfloat16" if what == SERVED_16 else "float32")
        note = f" alone; bound by {self._summary['bottleneck']}"
        # ResNet-50 has too few weights for a link to matter.
        if what == SERVED and self._network == "alexnet-tv":
            note += f"; {self._bounds()}"
        yield judge(self._context, self._network, what, served, alone, note)

    def _alone_rates(self) -> Rates:
        if self._alone is None:
            self._alone = self._paceline(wire=None)
        return self._alone

    def _paceline(self, wire: str | None) -> Rates:
        """Without a wire, the worker runs alone and updates on its device."""
        context, run = self._context, Path("run")
        flags = {
            "--network": self._network,
            "--image-shape": f"3,{context.side},{context.side}",
            "--dtype": context.dtype,
            "--benchmark": 1,
            "--batch-size": context.batch,
            "--max-steps": self._steps,
            "--lr": 0.001,
            "--mom": 0.9,
            "--wd": 0.0001,
        }
        worker = ["paceline-worker", *context.device_flags, *flag_words(flags)]
        output = ["--out", run, "--keep-checkpoints", 0]
        command = [*worker, "--kv-store", "device", *output]
        if wire is not None:
            launch = [*LAUNCH, "-n", 1, "-s", context.servers, *output]
            command = [*launch, *worker, "--kv-store", "dist_device_sync", "--wire-dtype", wire]
        rates = []
        for _ in range(context.repeats):
            shutil.rmtree(run, ignore_errors=True)
            run_program(command)
            self._summary = read_summary(run)
            rates.append(self._summary["samples_per_sec"])
        return Rates(rates)

    @staticmethod
    def _pytorch(*arguments: object) -> dict[str, Any]:
        return run_for_object(
            [sys.executable, "-m", "gpu_kit.torch_speed", sys.argv[1], *arguments]
        )

    def _bounds(self) -> str:
        """The images a second that each link would allow, if nothing else took any time."""
        context, links = self._context, self._pytorch("links")
        parameters = self._summary["placement"]["elements"]
        down, up = 4 * parameters, 4 * parameters + context.batch * 3 * context.side**2
        pcie = context.batch / max(down / links["download"], up / links["upload"])
        memory = context.batch * links["memory"] * context.servers / (SERVER_BYTES * parameters)
        return f"PCIe allows {pcie:.0f}, the server's memory {memory:.0f}"


def rows(context: Context) -> Iterator[Row]:
    networks = {network: Measurements(context, network) for network in context.networks}
    for network, measurements in networks.items():
        yield from attempt(f"{network} {EAGER}", measurements.beside_pytorch(EAGER))
        for what in (SERVED, SERVED_16):
            yield from attempt(f"{network} {what}", measurements.through_server(what))
    # Last, since compiling takes longest and may use up the part's time.
    for network, measurements in networks.items():
        yield from attempt(f"{network} {COMPILED}", measurements.beside_pytorch(COMPILED))
