"""A network's layers as the paced peers take them, and the pacing that they share.

Run with torchvision, it prints the layers of a model as JSON.

Arguments: MODEL
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from bench.harness.timing import time_steps

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Layer:
    sizes: list[int]  # of its trainable tensors
    share: float  # of the network's multiply-adds


class Pacer:
    """Sleeps as a device would compute: a late wake-up is made up, and a wait never is."""

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._due = 0.0

    def resume(self) -> None:
        self._due = time.perf_counter()

    def wait_for(self, wait: Callable[[], object]) -> None:
        start = time.perf_counter()
        wait()
        self._due += time.perf_counter() - start

    def forward(self, layer: Layer) -> None:
        self._compute(layer.share / 3)

    def backward(self, layer: Layer) -> None:
        self._compute(layer.share * 2 / 3)

    def _compute(self, share: float) -> None:
        self._due += share * self._step_seconds
        if (left := self._due - time.perf_counter()) > 0:
            time.sleep(left)


def parse_layers(text: str) -> list[Layer]:
    return [Layer(**layer) for layer in json.loads(text)["layers"]]


def print_step_ms(step: Callable[[], None], steps: int) -> None:
    print(json.dumps({"step_ms": statistics.mean(time_steps(step, WARM_UP_STEPS, steps))}))


def main() -> None:
    import torch
    import torchvision

    found: list[tuple[list[int], int]] = []

    def note(module: Any, _inputs: Any, output: Any) -> None:
        places = output[0, 0].numel() if module.weight.dim() > 1 else 0
        found.append(([p.numel() for p in module.parameters()], module.weight.numel() * places))

    model = torchvision.models.get_model(sys.argv[1]).eval()
    for module in model.modules():
        if hasattr(module, "weight"):
            module.register_forward_hook(note)
    with torch.no_grad():
        model(torch.zeros(1, 3, 224, 224))
    total = sum(cost for _, cost in found)
    print(json.dumps({"layers": [asdict(Layer(sizes, cost / total)) for sizes, cost in found]}))


if __name__ == "__main__":
    main()
