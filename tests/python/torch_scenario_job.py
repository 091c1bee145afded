"""A worker that checks every scenario, or those whose names contain one of its arguments."""

import sys

import torch

import paceline
import torch_model_scenarios  # noqa: F401
import torch_optimizer_scenarios  # noqa: F401
from torch_runs import SCENARIOS, check

torch.set_num_threads(1)
store = paceline.kvstore.create()
checked = 0
for function, modes, tolerance in SCENARIOS:
    for mode in modes if any(word in function.__name__ for word in sys.argv[1:] or [""]) else ():
        check(function, store, mode, tolerance)
        checked += 1
print(f"worker {store.rank} checked {checked} cases")
