"""Async mode. The workers take turns, so that the result is known."""

import copy
from typing import Any

import torch

from gpu_kit.torch_scenarios.pieces import error, perceptron, weights
from gpu_kit.torch_scenarios.runs import Run, WorkerRun
from gpu_kit.torch_scenarios.scenario import scenario
from paceline.torch import DistributedOptimizer

_STEPS = 5
# Without momentum the servers' replies do not look ahead.
_OPTIONS: dict[str, Any] = {"lr": 0.1, "weight_decay": 0.05}


def _in_turns(run: Run) -> Any:
    """A worker computes with the weights that followed its own last push."""
    model = perceptron(run.device)
    optimizer = torch.optim.SGD(model.parameters(), **_OPTIONS)
    copies = [copy.deepcopy(model) for _ in run.ranks]
    for step in range(_STEPS):
        for rank, stale in enumerate(copies):
            loss = error(stale(run.batch(rank, step)))
            gradients = torch.autograd.grad(loss, list(stale.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
            stale.load_state_dict(model.state_dict())
    return weights(model)


@scenario("servers", "overlap_forward", "local_gradients", reference=_in_turns, store="async")
def each_async_push_is_an_update(run: WorkerRun) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), **_OPTIONS), model)
    for step in range(_STEPS):
        for rank in run.ranks:
            if rank == run.store.rank:
                optimizer.zero_grad()
                run.backward(run.losses(model, step))
                optimizer.step()
            run.store.barrier()
    assert isinstance(optimizer, DistributedOptimizer)
    optimizer.synchronize()
    return weights(model)
