"""One member of MXNet's exchange: dist_sync, with SGD, momentum and weight decay on the servers.

The role comes from DMLC_ROLE. A scheduler or a server does all its work inside `import mxnet`.

Arguments: STEPS
"""

import json
import statistics
import sys

import mxnet as mx

from bench.exchange.resnet50_keys import key_sizes
from bench.harness.timing import time_steps

WARM_UP_STEPS = 3


def main() -> None:
    store = mx.kv.create("dist_sync")
    store.set_optimizer(
        mx.optimizer.SGD(
            learning_rate=0.01, momentum=0.9, wd=1e-4, rescale_grad=1 / store.num_workers
        )
    )
    weights = [mx.nd.ones(size) for size in key_sizes()]
    gradients = [mx.nd.random.uniform(shape=size) for size in key_sizes()]
    for key, value in enumerate(weights):
        store.init(key, value)
    mx.nd.waitall()

    def step() -> None:
        for key, gradient in enumerate(gradients):
            store.pushpull(key, gradient, out=weights[key], priority=-key)
        mx.nd.waitall()

    step_ms = statistics.median(time_steps(step, WARM_UP_STEPS, int(sys.argv[1])))
    if not all(value.max().asscalar() < 1 for value in weights):
        sys.exit("the servers did not update every weight")
    print(json.dumps({"step_ms": step_ms, "setup": f"MXNet {mx.__version__}, tuned malloc"}))


if __name__ == "__main__":
    main()
