"""Least squares on the store, with NumPy alone. It fails unless both workers' data took part."""

import numpy as np

import paceline

store = paceline.kvstore.create("dist_device_sync")
assert store.num_workers == 2
# Each worker sees only its own half of the features.
truth = np.arange(8, dtype=np.float32)
inputs = np.random.default_rng(store.rank).standard_normal((64, 8), dtype=np.float32)
inputs[:, store.rank :: 2] = 0
weights = np.zeros(8, dtype=np.float32)
store.init("weights", weights)
store.set_optimizer(paceline.kvstore.Optimizer("sgd", learning_rate=0.3))
for _ in range(100):
    gradient = inputs.T @ (inputs @ (weights - truth)) / len(inputs)
    store.pushpull("weights", gradient, out=weights)
np.testing.assert_allclose(weights, truth, atol=1e-3)
store.close()
