"""The five stages, and their parts. A part is one process tree with one time limit."""

import sys
from dataclasses import dataclass
from pathlib import Path

from gpu_kit.context import Context

STAGES = ("selftest", "gradients", "scenarios", "jpegs", "speed")


@dataclass(frozen=True)
class Part:
    name: str  # its stage's, or STAGE.PART
    entry: str  # MODULE:FUNCTION that gives its rows, or a module to run if it uses the package
    planned_seconds: int  # on an H100; it is not started with less time left
    limit_seconds: int
    # It tests the Python package, and is told only PyTorch's device.
    uses_package: bool = False

    @property
    def stage(self) -> str:
        return self.name.partition(".")[0]

    def command(self, context: Context, context_file: Path) -> list[str]:
        entry = f"gpu_kit.{self.entry}"
        if self.uses_package:
            return [sys.executable, "-m", entry, "--device", context.torch_device]
        return [sys.executable, "-m", "gpu_kit.run_part", str(context_file), entry]


SETUP = Part("setup", "host:rows", 0, 180)
PARTS = (
    Part("selftest.small", "selftest:small_rows", 50, 180),
    Part("selftest.real", "selftest:real_rows", 40, 150),
    Part("selftest.sanitizer", "sanitizer:rows", 50, 120),
    Part("gradients", "gradients:rows", 70, 200),
    Part("scenarios", "torch_scenarios", 100, 240, uses_package=True),
    Part("scenarios.ddp", "torch_scenarios.ddp", 70, 240, uses_package=True),
    Part("jpegs", "jpegs:rows", 60, 180),
    Part("speed.training", "training_speed:rows", 200, 400),
    Part("speed.layers", "layer_times:rows", 30, 120),
    Part("speed.overhead", "torch_scenarios.overhead", 50, 150, uses_package=True),
    Part("speed.exchange", "exchange_speed:rows", 15, 60),
)


def choose_parts(words: list[str]) -> list[Part]:
    """A word is the name or number of a stage, or the name of a part. Raises ValueError."""
    names = {part: (part.name, part.stage, str(STAGES.index(part.stage) + 1)) for part in PARTS}
    for word in words:
        if not any(word in known for known in names.values()):
            raise ValueError(
                f"'{word}' is no stage or part. The stages are {', '.join(STAGES)}, or 1 to 5. "
                f"The parts are {', '.join(part.name for part in PARTS if '.' in part.name)}."
            )
    return [part for part in PARTS if not words or any(word in names[part] for word in words)]
