"""One member of MXNet's dist_sync around a paced network, with SGD on the servers.

Each gradient is pushed as backward makes it, and each layer waits only for its own weights. The
role comes from DMLC_ROLE. A scheduler or a server does all its work inside `import mxnet`.

Arguments: LAYERS_JSON STEP_SECONDS STEPS
"""

import itertools
import sys
from typing import Any

import mxnet as mx

from bench.scaling.paced_layers import Pacer, parse_layers, print_step_ms


def main() -> None:
    store = mx.kv.create("dist_sync")
    store.set_optimizer(mx.optimizer.SGD(learning_rate=0.01, momentum=0.9, wd=1e-4))
    pacer = Pacer(float(sys.argv[2]))
    numbers = itertools.count()

    def make_tensor(size: int) -> tuple[int, Any, Any]:
        return next(numbers), mx.nd.ones(size), mx.nd.random.uniform(shape=size)

    layers = [
        (layer, [make_tensor(size) for size in layer.sizes]) for layer in parse_layers(sys.argv[1])
    ]
    for _, tensors in layers:
        for key, weights, _ in tensors:
            store.init(key, weights)
    mx.nd.waitall()

    def step() -> None:
        pacer.resume()
        for layer, tensors in layers:
            for _, weights, _ in tensors:
                pacer.wait_for(weights.wait_to_read)
            pacer.forward(layer)
        for layer, tensors in reversed(layers):
            pacer.backward(layer)
            for key, weights, gradient in tensors:
                store.pushpull(key, gradient, out=weights, priority=-key)

    print_step_ms(step, int(sys.argv[3]))
    mx.nd.waitall()


if __name__ == "__main__":
    main()
