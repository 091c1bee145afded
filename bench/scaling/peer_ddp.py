"""One rank of PyTorch's DistributedDataParallel over Gloo, around a paced network.

The update is left out, as on a GPU it would take almost no time.

Arguments: RENDEZVOUS_FILE RANK WORKERS LAYERS_JSON STEP_SECONDS STEPS
"""

import sys
from typing import Any

import torch
import torch.distributed as dist

from bench.scaling.paced_layers import Layer, Pacer, parse_layers, print_step_ms


class Pace(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Any, layer: Any, *_weights: Any) -> Any:
        context.layer = layer
        layer.pacer.forward(layer.layer)
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        context.layer.pacer.backward(context.layer.layer)
        # Autograd takes a view that nothing else holds without copying it.
        return gradient, None, *(noise.view(-1) for noise in context.layer.noise)


class PacedLayer(torch.nn.Module):
    def __init__(self, layer: Layer, pacer: Pacer) -> None:
        super().__init__()
        self.layer, self.pacer = layer, pacer
        self.weights = torch.nn.ParameterList(torch.zeros(size) for size in layer.sizes)
        self.noise = [torch.rand(size) for size in layer.sizes]

    def forward(self, value: Any) -> Any:
        return Pace.apply(value, self, *self.weights)  # type: ignore[no-untyped-call]


def main() -> None:
    rank, workers = map(int, sys.argv[2:4])
    store = dist.FileStore(sys.argv[1], workers)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=workers)
    pacer = Pacer(float(sys.argv[5]))
    network = torch.nn.Sequential(
        *(PacedLayer(layer, pacer) for layer in parse_layers(sys.argv[4]))
    )
    model = torch.nn.parallel.DistributedDataParallel(
        network, gradient_as_bucket_view=True, init_sync=False
    )

    def step() -> None:
        model.zero_grad()
        pacer.resume()
        model(torch.ones(1)).backward()

    print_step_ms(step, int(sys.argv[6]))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
